#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "backends/backend.hpp"
#include "sys/numbers.hpp"

namespace fst {

/// Room for one device's part of a window, on its way from the files to the outputs. It lasts from run to
/// run.
struct Slot {
  unsigned device = 0;
  unsigned index = 0;                 ///< among its device's
  std::shared_ptr<std::byte> memory;  ///< on the host, near the device
  std::uint64_t memory_bytes = 0;
  std::shared_ptr<void> registration;  ///< of its staging memory, for direct reads

  // The pinning and the queue are slow to make, so the thread that first delivers from the slot does it.
  std::shared_ptr<void> pinned;
  std::uint64_t pinned_bytes = 0;  ///< the first of `memory`
  std::unique_ptr<Queue> queue;    // last, so that its work ends before the memory goes

  void unpin() {
    pinned.reset();
    pinned_bytes = 0;
  }
};

/// Makes the kernel provide the pages now, and leaves their contents unspecified.
inline void touch_pages(std::span<std::byte> memory) {
  for (std::size_t at = 0; at < memory.size(); at += 4 * KiB) memory[at] = std::byte{0};
}

using SlotsByDevice = std::vector<std::deque<Slot>>;

}  // namespace fst
