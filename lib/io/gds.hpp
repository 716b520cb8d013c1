// Reads that land in device memory without passing through the host's: GPUDirect Storage.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "fst/tensor.hpp"
#include "io/open_file.hpp"

namespace fst {

/// Safe to share between threads. A thread's device must be current: see Device::make_current.
class DeviceReader {
 public:
  virtual ~DeviceReader() = default;

  /// True or false where it is known whether reads really bypass host memory.
  [[nodiscard]] virtual std::optional<bool> is_native() const = 0;

  /// Makes reads into this device memory faster while the result lives.
  virtual std::shared_ptr<void> register_buffer(std::span<std::byte> buffer) = 0;

  /// A handle for read(). Throws Error (unavailable) with the cause and the remedy.
  virtual std::shared_ptr<void> register_file(const std::shared_ptr<OpenFile>& file, int descriptor) = 0;

  /// Reads to the start of a registered buffer. Gives the bytes read, or minus an errno.
  virtual std::int64_t read(void* handle, std::uint64_t offset, std::span<std::byte> buffer) = 0;
};

/// Loads the vendor's library, once. Throws Error (unavailable) with the cause and the remedy.
DeviceReader& open_gds(DeviceKind kind);

/// Whether the kernel's side of GDS is there. It costs one stat, and loads no library.
bool gds_driver_is_loaded();

}  // namespace fst
