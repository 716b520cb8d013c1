// The interface between the pipeline and a kind of memory. A back end knows no files and no tensors.
// Every failure throws fst::Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fst/copy.hpp"
#include "fst/system.hpp"
#include "ops/frame.hpp"
#include "ops/op.hpp"

namespace fst {

/// Work for one device, done in order and perhaps later. One thread uses a queue at a time, and destroying
/// it waits for what is left.
class Queue {
 public:
  virtual ~Queue() = default;

  virtual void upload(std::byte* device, const std::byte* host, std::size_t bytes) = 0;
  virtual void download(std::byte* host, const std::byte* device, std::size_t bytes) = 0;

  /// The ops of one call may run in any order, or at once.
  virtual void run(std::span<const Op> ops) = 0;
  virtual void checksum(std::span<const Region> regions) = 0;

  /// Unpacks each frame, and checks the CRC of what it wrote. Whatever a frame holds, it reads and writes
  /// only that frame's own bytes.
  virtual void unpack(const Unpacking& unpacking, std::span<const Frame> frames) = 0;

  /// Waits for all that was queued.
  virtual void finish() = 0;
};

/// Tells, without waiting, whether a stream has done the work that it had when it was marked.
using Fence = std::function<bool()>;

/// Safe to use from several threads.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  [[nodiscard]] virtual std::uint64_t free_bytes() const = 0;

  /// Aligned to 256 bytes, with unspecified contents unless allocates_zeros(). The memory may outlive the
  /// device object.
  virtual std::shared_ptr<std::byte> allocate(std::uint64_t bytes) = 0;
  [[nodiscard]] virtual bool allocates_zeros() const { return false; }

  /// The index of the first address that is not in writable memory of this device, if there is one.
  [[nodiscard]] virtual std::optional<std::size_t> find_foreign(
      std::span<std::byte* const> addresses) const = 0;

  /// Marks how far the caller's stream has been filled.
  virtual Fence mark(GpuStream /*stream*/) {
    return [] { return true; };
  }

  /// Makes host memory fit for fast uploads, to any device of this back end, while the result lives.
  virtual std::shared_ptr<void> pin(std::span<std::byte> host) = 0;

  /// The same for pages of a file that are mapped read-only. Null where that is impossible or unsafe.
  virtual std::shared_ptr<void> pin_file(std::span<const std::byte> /*pages*/) { return nullptr; }

  virtual std::unique_ptr<Queue> make_queue() = 0;

  /// Makes this the calling thread's device while the result lives, for libraries such as cuFile. No other
  /// call changes the thread's device.
  [[nodiscard]] virtual std::shared_ptr<void> make_current() { return nullptr; }

  [[nodiscard]] bool is_host() const { return info().id.kind == DeviceKind::cpu; }
};

class Backend {
 public:
  virtual ~Backend() = default;

  /// Throws Error (unavailable) with the runtime's reason rather than give 0.
  virtual int device_count() = 0;
  virtual DeviceInfo describe(int index) = 0;

  /// For BackendInfo::runtime. Throws Error (unavailable) if there is none.
  virtual std::string runtime() { return {}; }

  /// Those that its kernels were built for. It needs no runtime.
  virtual std::vector<std::string> architectures() { return {}; }

  /// Starts the runtime on that device, so that no later call pays for it.
  virtual std::shared_ptr<Device> open(int index) = 0;
};

/// Changes with anything in this file, op.hpp or frame.hpp.
constexpr int backend_abi_version = 4;

}  // namespace fst

/// A plug-in's one symbol. Null if the plug-in was built for another version.
extern "C" __attribute__((visibility("default"))) fst::Backend* fst_backend(int abi_version);
