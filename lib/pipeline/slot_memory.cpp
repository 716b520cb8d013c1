#include "pipeline/slot_memory.hpp"

#include <thread>

#include "backends/host/host_backend.hpp"
#include "sys/numbers.hpp"

namespace fst {

SlotMemory::SlotMemory(Device& device, std::uint64_t bytes)
    : device_(device),
      bytes_(bytes),
      memory_(map_host_memory(round_up(bytes, huge_page_bytes))),
      is_pinned_(device.is_host() || bytes == 0) {}

void SlotMemory::prepare(unsigned thread, unsigned threads, const std::stop_token& stop) {
  if (is_pinned_) return;
  for (std::uint64_t page = thread * huge_page_bytes; page < bytes_; page += threads * huge_page_bytes) {
    for (std::uint64_t at = page; at < page + huge_page_bytes; at += 4 * KiB)
      memory_.get()[at] = std::byte{0};
  }
  if (++prepared_ == threads) return pin();
  while (prepared_ < threads && !stop.stop_requested()) std::this_thread::yield();
}

void SlotMemory::pin() {
  if (is_pinned_) return;
  const std::lock_guard lock(pinning_);
  if (!is_pinned_) pinned_ = device_.pin({memory_.get(), bytes_});
  is_pinned_ = true;
}

}  // namespace fst
