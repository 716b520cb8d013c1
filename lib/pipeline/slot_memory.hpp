#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>

#include "backends/backend.hpp"

namespace fst {

/// The host memory of all slots. Pinning it is a load's largest fixed cost, so it overlaps the first reads.
class SlotMemory {
 public:
  SlotMemory(Device& device, std::uint64_t bytes);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

  /// Each of `threads` calls this once before it reads. They fault the pages in together: the driver would do
  /// it alone, and both it and a read would hold the lock that starting the other threads needs.
  void prepare(unsigned thread, unsigned threads, const std::stop_token& stop);

  /// Call before a copy. Only the first call does anything.
  void pin();

 private:
  Device& device_;
  std::uint64_t bytes_;
  std::shared_ptr<std::byte> memory_;
  std::atomic<unsigned> prepared_ = 0;
  std::atomic<bool> is_pinned_;
  std::mutex pinning_;
  std::shared_ptr<void> pinned_;
};

}  // namespace fst
