#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <span>

#include "fst/dtype.hpp"

namespace fst {

constexpr std::uint64_t KiB = 1024;
constexpr std::uint64_t MiB = 1024 * KiB;
constexpr std::uint64_t GiB = 1024 * MiB;
constexpr std::uint64_t huge_page_bytes = 2 * MiB;

struct Range {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  [[nodiscard]] std::uint64_t size() const { return end - begin; }
};

/// Rows of bytes within something larger.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t rows = 1;
  std::uint64_t row_bytes = 0;
  std::uint64_t pitch = 0;

  [[nodiscard]] std::uint64_t bytes() const { return rows * row_bytes; }
  [[nodiscard]] std::uint64_t end() const { return offset + ((rows - 1) * pitch) + row_bytes; }
  [[nodiscard]] bool contiguous() const { return rows == 1 || pitch == row_bytes; }
  auto operator<=>(const Extent&) const = default;
};

constexpr std::uint64_t divide_up(std::uint64_t value, std::uint64_t by) { return (value + by - 1) / by; }
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t to) { return divide_up(value, to) * to; }
constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t to) { return value / to * to; }

constexpr std::uint64_t element_count(std::span<const std::uint64_t> shape) {
  std::uint64_t count = 1;
  for (const std::uint64_t extent : shape) count *= extent;
  return count;
}

constexpr std::uint64_t last_dimension(std::span<const std::uint64_t> shape) {
  return shape.empty() ? 1 : shape.back();
}

/// Sub-byte types are moved in whole bytes.
constexpr std::uint64_t element_bytes(DType type) { return std::max(1U, bits_of(type) / 8); }

constexpr std::uint64_t bytes_of(DType type, std::uint64_t elements) { return elements * bits_of(type) / 8; }

}  // namespace fst
