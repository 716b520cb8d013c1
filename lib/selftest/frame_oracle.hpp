// Frames written bit by bit from docs/packed-format.md: nothing shared with the encoder or the decoders.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/frame.hpp"

namespace fst::selftest {

/// The length of each symbol's code, or 0.
using OracleCode = std::array<std::uint8_t, 256>;

constexpr std::size_t oracle_lane_ends_at = 128;
constexpr std::size_t oracle_rests_at = 640;

struct OracleMethod {
  Packing packing;
  unsigned value_bytes;
  std::uint32_t symbol_bits;  ///< a mask

  /// The value that has this symbol, and its other bits from `others`.
  [[nodiscard]] std::uint32_t with_symbol(std::uint32_t others, unsigned symbol) const;
  [[nodiscard]] std::size_t lanes_at(std::size_t bytes) const {
    return oracle_rests_at + bytes - (bytes / value_bytes);
  }
};

constexpr std::array<OracleMethod, 3> oracle_methods{
    {{Packing::float8, 2, 0x7878}, {Packing::float16, 2, 0x7f80}, {Packing::float32, 4, 0x7f800000}}};

/// Every symbol of the data must have a code. The frame may be no smaller than the data.
std::vector<std::byte> write_frame(const OracleMethod& method, const OracleCode& code,
                                   std::span<const std::byte> data);

/// The lengths that a frame starts with.
OracleCode code_of_frame(std::span<const std::byte> frame);

}  // namespace fst::selftest
