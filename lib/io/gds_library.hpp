// The vendor's library for GPUDirect Storage, whose reads land in device memory without passing through the
// host's.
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
class GdsLibrary {
 public:
  virtual ~GdsLibrary() = default;

  /// True or false where it is known whether reads really bypass host memory.
  [[nodiscard]] virtual std::optional<bool> is_native() const = 0;

  /// Makes reads into this device memory faster while the result lives.
  virtual std::shared_ptr<void> register_buffer(std::span<std::byte> buffer) = 0;

  /// A handle for read(). Throws Error (unavailable) with the cause and the remedy.
  virtual std::shared_ptr<void> register_file(const std::shared_ptr<OpenFile>& file, int descriptor) = 0;

  /// Reads to an offset in a registered buffer. Gives the bytes read, or minus an errno.
  virtual std::int64_t read(void* handle, Range range, std::byte* buffer, std::uint64_t buffer_offset) = 0;
};

/// Throws Error (unavailable) with the cause and the remedy if there is no library. It touches no device.
void require_gds(DeviceKind kind);

/// Starts the library, once, on the calling thread's device. Throws as require_gds does.
GdsLibrary& open_gds(DeviceKind kind);

/// Whether the kernel's side of GDS is there. It costs one stat, and loads no library.
bool gds_driver_is_loaded();

}  // namespace fst
