#include "pipeline/borrower.hpp"

#include <utility>

#include "sys/stopwatch.hpp"

namespace fst {
namespace {

/// Fewer slow calls in a row may be chance.
constexpr unsigned slow_calls_believed = 3;

/// Other threads are worth their CPU time if pinning is slower than this for each thread that there is.
constexpr double pinned_bytes_a_second = 15e9;

/// Unpinning takes a thirtieth of this, unless it has to wait for work that isn't ours.
constexpr double slow_return_seconds = 0.01;

}  // namespace

std::shared_ptr<const std::byte> Borrower::pin(const Window& window) {
  const Stopwatch clock;
  auto loan = run_.fetcher.lend(window.file, window.stored, [&](std::span<const std::byte> pages) {
    std::shared_ptr<void> pinned = run_.devices.front()->pin_file(pages);
    is_willing_ = pinned != nullptr;
    return pinned;
  });
  // Small pages are slow to pin.
  const double slow_seconds =
      static_cast<double>(window.stored.size()) / pinned_bytes_a_second / run_.sizes.threads;
  slow_pins_ = clock.seconds() > slow_seconds ? slow_pins_ + 1 : 0;
  return loan;
}

/// Unpinning waits until the whole GPU is idle, so it is done between two copies, and before the window's
/// kernels.
void Borrower::return_loan() {
  queue_->finish();
  const Stopwatch clock;
  loan_.reset();
  slow_returns_ = clock.seconds() > slow_return_seconds ? slow_returns_ + 1 : 0;
  if (slow_returns_ == slow_calls_believed) is_willing_ = false;
}

std::uint64_t Borrower::borrow(const Task& task) {
  OpenWindow& open = *task.window;
  const Window& window = run_.schedule.windows[open.index];
  std::shared_ptr<const std::byte> loan = pin(window);
  if (!loan) {
    pool_.decline(task);
    pool_.let_others_copy(true);
    return 0;
  }
  if (!queue_) queue_ = run_.devices.front()->make_queue();
  const bool had_loan = has_loan();
  if (had_loan) return_loan();
  loan_ = std::move(loan);
  open.is_staged = true;
  queue_->upload(run_.staging(0, open.portions.front().slot->index), loan_.get(), window.stored.size());
  if (const Task last = std::exchange(task_, task); had_loan) pool_.finish(last);
  // Their copies make unpinning wait, so other threads only slow down a borrower that is doing well.
  pool_.let_others_copy(!is_willing_ || slow_pins_ >= slow_calls_believed);
  return window.stored.size();
}

void Borrower::settle() {
  return_loan();
  pool_.finish(task_);
  if (!is_willing_) pool_.let_others_copy(true);
}

}  // namespace fst
