// TensorStream: the plan cut into batches, each loaded into memory of its own by a thread that keeps ahead.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <exception>
#include <numeric>
#include <thread>
#include <utility>

#include "api/state.hpp"
#include "schedule/geometry.hpp"
#include "sys/fail.hpp"
#include "sys/parallel.hpp"

namespace fst {
namespace detail {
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

void drop_repeats(std::vector<std::string>& lines) {
  std::vector<std::string> kept;
  for (std::string& line : lines) {
    if (std::ranges::find(kept, line) == kept.end()) kept.push_back(std::move(line));
  }
  lines = std::move(kept);
}

}  // namespace

class ReadAhead {
 public:
  ReadAhead(std::shared_ptr<const PlanState> plan, std::uint64_t budget_bytes)
      : plan_(std::move(plan)), budget_bytes_(budget_bytes) {
    thread_ = std::jthread([this, loader = Loader(plan_, report_)](const std::stop_token& stop) mutable {
      std::exception_ptr error;
      try {
        load_batches(loader, stop);
      } catch (...) {
        error = std::current_exception();
      }
      const std::lock_guard lock(mutex_);
      error_ = error;
      finished_ = true;
      changed_.notify_all();
    });
  }

  std::optional<Tensor> next(const OnProgress& on_progress) {
    std::unique_lock lock(mutex_);
    held_bytes_ -= std::exchange(passed_bytes_, 0);
    starved_ = ready_.empty();
    changed_.notify_all();
    while (!changed_.wait_for(lock, poll_interval, [&] { return !ready_.empty() || finished_; })) {
      starved_ = true;  // another thread may have taken the batch that came for both
      changed_.notify_all();
      const Progress progress{"loading", report_.bytes_loaded, plan_->report.bytes_loaded};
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

  Report report() {
    const std::lock_guard lock(mutex_);
    return report_;
  }

 private:
  struct Ready {
    Tensor tensor;
    std::optional<std::uint64_t> batch_bytes;  ///< on the first tensor of a batch
  };

  void load_batches(Loader& loader, const std::stop_token& stop) {
    const Layout& whole = plan_->layout;
    const std::vector<std::uint32_t> order = in_reading_order(whole);
    const auto bytes_at = [&](auto at) {
      return round_up(memory_bytes(whole.outputs[*at]), tensor_alignment);
    };
    const auto cancel_on_stop = [&](const Progress&) {
      if (stop.stop_requested()) throw Error(Failure::system, "the iterator was closed");
    };
    Report report = this->report();
    for (auto first = order.begin(), last = first; first != order.end(); first = last) {
      std::uint64_t bytes = bytes_at(last++);
      while (last != order.end() && bytes + bytes_at(last) <= budget_bytes_ / 3) bytes += bytes_at(last++);
      const Layout batch = batch_of(whole, {first, last});
      const Schedule schedule = make_schedule(plan_->catalog(), batch, plan_->devices.size(), plan_->limits);

      std::unique_lock lock(mutex_);
      if (!changed_.wait(lock, stop, [&] { return held_bytes_ + bytes <= budget_bytes_ || starved_; }))
        return;
      held_bytes_ += bytes;
      lock.unlock();
      std::vector<Tensor> tensors = loader.run(batch, schedule, nullptr, report, cancel_on_stop);
      drop_repeats(report.notes);
      drop_repeats(report.checks);

      lock.lock();
      report_ = report;
      for (Tensor& tensor : tensors) {
        const bool leads = &tensor == tensors.data();
        ready_.push_back({std::move(tensor), leads ? std::optional(bytes) : std::nullopt});
      }
      starved_ = false;
      changed_.notify_all();
    }
  }

  std::shared_ptr<const PlanState> plan_;
  std::uint64_t budget_bytes_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  Report report_;
  std::deque<Ready> ready_;
  std::uint64_t held_bytes_ = 0;     ///< of batches being loaded, waiting, or with the caller
  std::uint64_t current_bytes_ = 0;  ///< of the batch that the last tensor came from
  std::uint64_t passed_bytes_ = 0;   ///< of the batch before it, until the next call
  bool starved_ = false;             ///< the caller is waiting, so even a batch over the budget must come
  bool finished_ = false;
  std::exception_ptr error_;
  std::jthread thread_;  // last, so that it ends first
};

}  // namespace detail

TensorStream Plan::iterate(std::uint64_t budget_bytes) const {
  const Options& options = state_->options;
  if (options.stream || options.sha256 || options.min_gbps > 0 || !options.save.empty() ||
      !options.check.empty() || !options.write_manifest.empty()) {
    fail(Failure::usage,
         "stream, sha256, min-gbps, save, check and write-manifest concern a whole load, so an iterator "
         "can't take them. Use load for those.");
  }
  return TensorStream(std::make_shared<detail::ReadAhead>(state_, budget_bytes));
}

std::optional<Tensor> TensorStream::next(const OnProgress& on_progress) { return state_->next(on_progress); }

Report TensorStream::report() const { return state_->report(); }

}  // namespace fst
