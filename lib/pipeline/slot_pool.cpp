#include "pipeline/slot_pool.hpp"

#include <algorithm>

namespace fst {

SlotPool::SlotPool(const Schedule& schedule, std::span<Slot> slots, std::uint64_t read_bytes)
    : schedule_(schedule),
      read_bytes_(read_bytes),
      done_(schedule.windows.size()),
      seconds_(done_.size() + 1) {
  for (Slot& slot : slots) free_.insert(free_.begin(), &slot);
}

Task SlotPool::next(bool may_read, bool may_wait, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  Task task;
  changed_.wait(lock, stop, [&] {
    task = find_task(may_read);
    return task.kind != Task::Kind::none || !may_wait || is_winding_down();
  });
  // A thread with enough reads in flight may have freed a slot, which an idle one should fill.
  if (!may_read && !free_.empty() && next_step_ < done_.size()) changed_.notify_one();
  return task;
}

/// Each window that is left belongs to a thread that will ask again. Idle threads can end now, beside the
/// last copies: waking and ending them afterwards would take a millisecond or two.
bool SlotPool::is_winding_down() const {
  return next_step_ == done_.size() && filling_ == nullptr && parked_.empty();
}

Task SlotPool::find_task(bool may_read) {
  while (true) {
    const auto ready = std::ranges::find_if(
        parked_, [&](Slot* slot) { return schedule_.windows[slot->window].after <= steps_complete_; });
    if (ready != parked_.end()) {
      Slot* slot = *ready;
      parked_.erase(ready);
      return {Task::Kind::deliver, slot};
    }
    if (!may_read || filling_ != nullptr || free_.empty() || next_step_ == done_.size()) break;
    start_step();
  }
  if (may_read && filling_ != nullptr) {
    const std::uint64_t end = schedule_.windows[filling_->window].end;
    const Task task{Task::Kind::read, filling_, unread_,
                    std::min(end, round_down(unread_, read_alignment) + read_bytes_)};
    unread_ = task.end;
    if (unread_ == end) filling_ = nullptr;
    return task;
  }
  if (retiring_ || copying_.empty()) return {};
  retiring_ = true;  // copies finish in about the order of their start, so one thread waits for all
  Slot* oldest = copying_.front();
  copying_.pop_front();
  return {Task::Kind::retire, oldest};
}

void SlotPool::start_step() {
  Slot& slot = *free_.back();
  free_.pop_back();
  const Window& window = schedule_.windows[slot.window = next_step_++];
  slot.in_place = false;
  slot.window_crc = 0;
  if (window.from_scratch || read_bytes_ == 0) {
    slot.data = nullptr;
    parked_.push_back(&slot);
  } else {
    slot.data = slot.memory.get() + (window.begin % read_alignment);
    slot.reads_left = divide_up(window.end - round_down(window.begin, read_alignment), read_bytes_);
    filling_ = &slot;
    unread_ = window.begin;
  }
  changed_.notify_all();
}

void SlotPool::finish(const Task& task) {
  const std::lock_guard lock(mutex_);
  if (task.kind == Task::Kind::read) {
    if (--task.slot->reads_left == 0) parked_.push_back(task.slot);  // its thread asks for work next
  } else if (task.kind == Task::Kind::deliver) {
    copying_.push_back(task.slot);
  } else {
    retire(*task.slot);
  }
}

void SlotPool::retire(Slot& slot) {
  retiring_ = false;
  free_.push_back(&slot);
  if (const Window& window = schedule_.windows[slot.window]; !window.from_scratch)
    bytes_done_ += window.bytes();
  done_[slot.window] = true;
  std::uint32_t complete = steps_complete_;
  while (complete < done_.size() && done_[complete]) seconds_[++complete] = clock_.seconds();
  steps_complete_ = complete;
  if (!parked_.empty() || complete == done_.size()) changed_.notify_all();
}

}  // namespace fst
