#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "fst/dtype.hpp"

namespace fst {

enum class DeviceKind : std::uint8_t { cpu, cuda, rocm };

struct DeviceId {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  bool operator==(const DeviceId&) const = default;
};

std::string_view name_of(DeviceKind kind);
std::string name_of(DeviceId device);  ///< "cpu", "cuda:0", "rocm:3"

/// A loaded tensor. Any copy keeps the memory, the name and the shape alive.
struct Tensor {
  std::string_view name;
  DType dtype = DType::u8;
  std::span<const std::uint64_t> shape;
  unsigned rank = 0;
  DeviceId device;
  /// Address on `device`, aligned to 256 bytes. Null in a plan and after a load with Options::stream.
  std::shared_ptr<std::byte> data;
  std::uint64_t bytes = 0;  ///< without row padding
  /// Bytes from one row of the last dimension to the next where rows are padded; 0 for a dense tensor.
  std::uint64_t row_stride = 0;
  std::optional<std::uint32_t> crc32;  ///< as zlib gives for the unpadded bytes; absent without verification
};

}  // namespace fst
