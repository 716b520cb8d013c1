#include "pipeline/borrower.hpp"

#include <utility>

#include "sys/stopwatch.hpp"

namespace fst {

std::shared_ptr<const std::byte> Borrower::borrow(const OpenWindow& open) {
  const Window& window = run_.schedule.windows[open.index];
  return run_.fetcher.lend(window.file, window.stored, [&](std::span<const std::byte> pages) {
    std::shared_ptr<void> pinned = run_.devices.front()->pin_file(pages);
    is_willing_ = pinned != nullptr;
    return pinned;
  });
}

void Borrower::exchange(OpenWindow& open, std::shared_ptr<const std::byte> loan) {
  // Unpinning waits until the whole GPU is idle. That is quick just now, between two copies, unless the host
  // program keeps the GPU busy.
  constexpr double slow_seconds = 0.01;
  constexpr unsigned most_slow_returns = 3;
  const Stopwatch clock;
  if (last_slot_ != nullptr) last_slot_->loan.reset();
  slow_returns_ = clock.seconds() > slow_seconds ? slow_returns_ + 1 : 0;
  if (slow_returns_ == most_slow_returns) is_willing_ = false;

  open.lent = loan.get();
  last_window_ = open.index;
  last_slot_ = open.portions.front().slot;
  last_slot_->loan = std::move(loan);
}

}  // namespace fst
