// cuFile or hipFile, whose reads can land in device memory without passing through the host's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "fst/tensor.hpp"
#include "io/gds_vendor.hpp"
#include "io/open_file.hpp"

namespace fst {

/// Safe to share between threads. A thread's device must be current: see Device::make_current.
class GdsLibrary {
 public:
  virtual ~GdsLibrary() = default;

  [[nodiscard]] virtual const GdsMode& mode() const = 0;
  [[nodiscard]] std::optional<bool> is_native() const { return mode().native; }

  /// Makes reads into this device memory faster while the result lives.
  virtual std::shared_ptr<void> register_buffer(std::span<std::byte> buffer) = 0;

  /// A handle for read(). Throws Error (unavailable) with the cause and the remedy.
  virtual std::shared_ptr<void> register_file(const std::shared_ptr<OpenFile>& file, int descriptor) = 0;

  /// Reads to an offset in a registered buffer. Gives the bytes read, or throws Error (system) with the path.
  virtual std::uint64_t read(void* handle, const std::string& path, Range range, std::byte* buffer,
                             std::uint64_t buffer_offset) = 0;
};

/// Throws Error (unavailable) with the cause and the remedy if there is no library. It touches no device.
void require_gds(DeviceKind kind);

/// Starts the library, once, on the calling thread's device, which must be open. Throws as require_gds does.
GdsLibrary& open_gds(DeviceKind kind);

/// False if --io auto won't use GDS on this machine. It reads one small file, and loads no library.
bool auto_may_choose_gds();

}  // namespace fst
