#include "load/read_ahead.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "sys/parallel.hpp"

namespace fst {
namespace {

/// The outputs in the checkpoint's order, so that a batch reads neighbouring bytes.
std::vector<std::uint32_t> in_reading_order(const Layout& layout) {
  std::vector<std::uint32_t> order(layout.outputs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::uint32_t i) {
    const auto rects = layout.rects_of(layout.outputs[i]);
    return rects.empty() ? 0 : rects.front().source;
  });
  return order;
}

/// Its names and shapes still point into the whole layout.
Layout batch_of(const Layout& whole, std::vector<std::uint32_t> outputs) {
  Layout batch{.tp = whole.tp, .ranks = whole.ranks, .quantized_to = whole.quantized_to};
  std::ranges::sort(outputs);
  for (const std::uint32_t index : outputs) {
    Output& output = batch.outputs.emplace_back(whole.outputs[index]);
    output.first_rect = static_cast<std::uint32_t>(batch.rects.size());
    for (const CopyRect& rect : whole.rects_of(whole.outputs[index])) {
      batch.rects.emplace_back(rect).output = static_cast<std::uint32_t>(batch.outputs.size() - 1);
    }
  }
  return batch;
}

}  // namespace

ReadAhead::ReadAhead(std::shared_ptr<const LoadPlan> plan, std::uint64_t budget_bytes)
    : plan_(std::move(plan)), budget_bytes_(budget_bytes) {
  auto loader = std::make_unique<Loader>(setup_of(plan_), plan_->report);
  report_ = loader->report();
  // The loader belongs to the thread, so that its staging memory is freed after the last batch.
  thread_ = std::jthread([this, loader = std::move(loader)](const std::stop_token& stop) {
    std::exception_ptr error;
    try {
      load_batches(*loader, stop);
    } catch (...) {
      error = std::current_exception();
    }
    const std::lock_guard lock(mutex_);
    error_ = error;
    finished_ = true;
    changed_.notify_all();
  });
}

std::optional<Tensor> ReadAhead::next(const OnProgress& on_progress) {
  home_.require("iterator");
  std::unique_lock lock(mutex_);
  held_bytes_ -= std::exchange(passed_bytes_, 0);
  starved_ = ready_.empty();
  changed_.notify_all();
  while (!changed_.wait_for(lock, poll_interval, [&] { return !ready_.empty() || finished_; })) {
    starved_ = true;  // another thread may have taken the batch that came for both
    changed_.notify_all();
    const Progress progress{"loading", report_.bytes_loaded, plan_->dry_run.bytes_loaded};
    lock.unlock();
    if (on_progress) on_progress(progress);
    lock.lock();
  }
  if (ready_.empty() && error_) std::rethrow_exception(error_);
  if (ready_.empty()) return std::nullopt;
  Ready front = std::move(ready_.front());
  ready_.pop_front();
  // The caller's loop variable holds one tensor until the next has come, so a batch counts for that long.
  if (front.batch_bytes) passed_bytes_ = std::exchange(current_bytes_, *front.batch_bytes);
  return std::move(front.tensor);
}

Report ReadAhead::report() {
  home_.require("iterator");
  const std::lock_guard lock(mutex_);
  return report_;
}

void ReadAhead::load_batches(Loader& loader, const std::stop_token& stop) {
  const Layout& whole = plan_->layout;
  const std::vector<std::uint32_t> order = in_reading_order(whole);
  const auto bytes_at = [&](auto at) { return bytes_in_arena(whole.outputs[*at]); };
  for (auto first = order.begin(), last = first; first != order.end(); first = last) {
    std::uint64_t bytes = bytes_at(last++);
    while (last != order.end() && bytes + bytes_at(last) <= budget_bytes_ / 3) bytes += bytes_at(last++);
    const Layout batch = batch_of(whole, {first, last});

    std::unique_lock lock(mutex_);
    if (!changed_.wait(lock, stop, [&] { return held_bytes_ + bytes <= budget_bytes_ || starved_; })) return;
    held_bytes_ += bytes;
    lock.unlock();
    std::vector<Tensor> tensors = loader.run(
        batch, nullptr, *make_arena_destination(batch, plan_->setup.devices.size()), cancel_on(stop));

    lock.lock();
    report_ = loader.report();
    for (Tensor& tensor : tensors) {
      const bool leads = &tensor == tensors.data();
      ready_.push_back({std::move(tensor), leads ? std::optional(bytes) : std::nullopt});
    }
    starved_ = false;
    changed_.notify_all();
  }
}

}  // namespace fst
