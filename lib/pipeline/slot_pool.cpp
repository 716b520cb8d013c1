#include "pipeline/slot_pool.hpp"

#include <algorithm>

#include "sys/assert.hpp"

namespace fst {
namespace {

using State = Slot::State;

void advance(Slot& slot, State from, State to) {
  FST_ASSERT(slot.state == from);
  slot.state = to;
}

/// Chunks meet on block borders. Where bytes land on the devices, each device reads the window for itself.
std::uint64_t reads_of(const Run& run, const Window& window) {
  if (run.settings.path == Path::direct) return run.devices.size();
  return divide_up(window.end - round_down(window.begin, read_alignment), run.sizes.chunk_bytes);
}

}  // namespace

SlotPool::SlotPool(const Run& run, std::deque<Slot>& slots)
    : run_(run), done_(run.schedule.windows.size()), seconds_(done_.size() + 1) {
  for (unsigned i = run.sizes.slots; i-- > 0;) free_.push_back(&slots[i]);
}

Task SlotPool::next(bool may_read, bool may_wait, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  Task task;
  changed_.wait(lock, stop, [&] {
    task = find_task(may_read);
    return task.kind != Task::Kind::none || !may_wait || is_winding_down();
  });
  // A thread with enough reads in flight may have freed a slot, which an idle one should fill.
  if (!may_read && !free_.empty() && next_window_ < done_.size()) changed_.notify_one();
  return task;
}

/// Each window that is left belongs to a thread that will ask again. Idle threads can end now, beside the
/// last copies: waking and ending them afterwards would take a millisecond or two.
bool SlotPool::is_winding_down() const {
  return next_window_ == done_.size() && filling_ == nullptr && parked_.empty();
}

Task SlotPool::find_task(bool may_read) {
  while (true) {
    const auto ready = std::ranges::find_if(
        parked_, [&](Slot* slot) { return run_.schedule.windows[slot->window].after <= windows_complete_; });
    if (ready != parked_.end()) {
      Slot* slot = *ready;
      parked_.erase(ready);
      advance(*slot, State::parked, State::delivering);
      return {Task::Kind::deliver, slot};
    }
    if (!may_read || filling_ != nullptr || free_.empty() || next_window_ == done_.size()) break;
    start_window();
  }
  if (may_read && filling_ != nullptr) return take_read();
  if (retiring_ || copying_.empty()) return {};
  retiring_ = true;  // copies finish in about the order of their start, so one thread waits for all
  Slot* oldest = copying_.front();
  copying_.pop_front();
  return {Task::Kind::retire, oldest};
}

Task SlotPool::take_read() {
  const Window& window = run_.schedule.windows[filling_->window];
  Task task{Task::Kind::read, filling_, window.range()};
  if (run_.settings.path == Path::direct) {
    task.device = reads_taken_;
  } else {
    const std::uint64_t start =
        round_down(window.begin, read_alignment) + (reads_taken_ * run_.sizes.chunk_bytes);
    task.range = {std::max(start, window.begin), std::min(start + run_.sizes.chunk_bytes, window.end)};
  }
  if (++reads_taken_ == reads_of(run_, window)) filling_ = nullptr;
  return task;
}

void SlotPool::start_window() {
  Slot& slot = *free_.back();
  free_.pop_back();
  const Window& window = run_.schedule.windows[slot.window = next_window_++];
  FST_ASSERT(window.after <= slot.window);  // or it would wait for itself
  slot.is_cut = slot.read_in_place = false;
  advance(slot, State::free, window.from_scratch ? State::parked : State::reading);
  if (window.from_scratch) {
    parked_.push_back(&slot);
  } else {
    slot.reads_left = reads_of(run_, window);
    filling_ = &slot;
    reads_taken_ = 0;
  }
  changed_.notify_all();
}

void SlotPool::finish(const Task& task) {
  const std::lock_guard lock(mutex_);
  Slot& slot = *task.slot;
  if (task.kind == Task::Kind::read) {
    advance(slot, State::reading, --slot.reads_left == 0 ? State::parked : State::reading);
    if (slot.reads_left == 0) parked_.push_back(&slot);  // its thread asks for work next, so nobody is woken
  } else if (task.kind == Task::Kind::deliver) {
    advance(slot, State::delivering, State::copying);
    copying_.push_back(&slot);
  } else {
    retire(slot);
  }
}

void SlotPool::retire(Slot& slot) {
  advance(slot, State::copying, State::free);
  retiring_ = false;
  free_.push_back(&slot);
  if (const Window& window = run_.schedule.windows[slot.window]; !window.from_scratch)
    bytes_done_ += window.bytes();
  done_[slot.window] = true;
  std::uint32_t complete = windows_complete_;
  while (complete < done_.size() && done_[complete]) seconds_[++complete] = clock_.seconds();
  windows_complete_ = complete;
  if (!parked_.empty() || complete == done_.size()) changed_.notify_all();
}

}  // namespace fst
