#include "pipeline/slot_pool.hpp"

#include <algorithm>

#include "sys/assert.hpp"

namespace fst {
namespace {

using State = OpenWindow::State;

void advance(OpenWindow& open, State from, State to) {
  FST_ASSERT(open.state == from);
  open.state = to;
}

/// Chunks meet on block borders. Where bytes land on the devices, each device reads the window for itself.
std::uint64_t reads_of(const Run& run, Range stretch) {
  if (run.settings.path == Path::direct) return run.devices.size();
  return divide_up(stretch.end - round_down(stretch.begin, read_alignment), run.sizes.chunk_bytes);
}

}  // namespace

SlotPool::SlotPool(const Run& run, SlotsByDevice& slots)
    : run_(run),
      free_slots_(slots.size()),
      windows_(run.sizes.slots * slots.size()),
      done_(run.schedule.windows.size()),
      seconds_(done_.size() + 1) {
  for (std::size_t device = 0; device < slots.size(); ++device) {
    for (unsigned i = run.sizes.slots; i-- > 0;) free_slots_[device].push_back(&slots[device][i]);
  }
  for (OpenWindow& open : windows_) unused_.push_back(&open);
}

Task SlotPool::next(bool may_read, bool may_wait, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  Task task;
  changed_.wait(lock, stop, [&] {
    task = find_task(may_read);
    return task.kind != Task::Kind::none || !may_wait || is_winding_down();
  });
  // A thread with enough reads in flight may have freed a slot, which an idle one should fill.
  if (!may_read && can_start_window()) changed_.notify_one();
  return task;
}

/// Each window that is left belongs to a thread that will ask again. Idle threads can end now, beside the
/// last copies: waking and ending them afterwards would take a millisecond or two.
bool SlotPool::is_winding_down() const {
  return next_window_ == done_.size() && filling_ == nullptr && parked_.empty();
}

Task SlotPool::find_task(bool may_read) {
  while (true) {
    const auto ready = std::ranges::find_if(parked_, [&](const OpenWindow* open) {
      return run_.schedule.windows[open->index].after <= windows_complete_;
    });
    if (ready != parked_.end()) {
      OpenWindow* open = *ready;
      parked_.erase(ready);
      advance(*open, State::parked, State::delivering);
      return {Task::Kind::deliver, open};
    }
    if (!may_read || filling_ != nullptr || !can_start_window()) break;
    start_window();
  }
  if (may_read && filling_ != nullptr) return take_read();
  if (retiring_ || copying_.empty()) return {};
  retiring_ = true;  // copies finish in about the order of their start, so one thread waits for all
  OpenWindow* oldest = copying_.front();
  copying_.pop_front();
  return {Task::Kind::retire, oldest};
}

Task SlotPool::take_read() {
  const Range stretch = untaken_.front();
  Task task{Task::Kind::read, filling_, stretch};
  if (run_.settings.path == Path::direct) {
    task.device = reads_taken_;
  } else {
    const std::uint64_t start =
        round_down(stretch.begin, read_alignment) + (reads_taken_ * run_.sizes.chunk_bytes);
    task.range = {std::max(start, stretch.begin), std::min(start + run_.sizes.chunk_bytes, stretch.end)};
  }
  if (++reads_taken_ == reads_of(run_, stretch)) {
    reads_taken_ = 0;
    untaken_ = untaken_.subspan(1);
    if (untaken_.empty()) filling_ = nullptr;
  }
  return task;
}

bool SlotPool::can_start_window() const {
  if (next_window_ == done_.size() || unused_.empty()) return false;
  for (unsigned device = 0; device < free_slots_.size(); ++device) {
    if (free_slots_[device].empty() && run_.schedule.windows[next_window_].concerns(device)) return false;
  }
  return true;
}

void SlotPool::start_window() {
  OpenWindow& open = *unused_.back();
  unused_.pop_back();
  const Window& window = run_.schedule.windows[open.index = next_window_++];
  FST_ASSERT(window.after <= open.index);  // or it would wait for itself
  open.portions.clear();
  for (unsigned device = 0; device < free_slots_.size(); ++device) {
    if (!window.concerns(device)) continue;
    open.portions.push_back({free_slots_[device].back()});
    free_slots_[device].pop_back();
  }
  open.is_cut = open.read_in_place = false;
  advance(open, State::unused, window.from_scratch ? State::parked : State::reading);
  if (window.from_scratch) {
    parked_.push_back(&open);
  } else {
    filling_ = &open;
    untaken_ = run_.schedule.stretches_of(window);
    for (const Range stretch : untaken_) open.reads_left += reads_of(run_, stretch);
  }
  changed_.notify_all();
}

void SlotPool::finish(const Task& task) {
  const std::lock_guard lock(mutex_);
  OpenWindow& open = *task.window;
  if (task.kind == Task::Kind::read) {
    advance(open, State::reading, --open.reads_left == 0 ? State::parked : State::reading);
    if (open.reads_left == 0) parked_.push_back(&open);  // its thread asks for work next, so nobody is woken
  } else if (task.kind == Task::Kind::deliver) {
    advance(open, State::delivering, State::copying);
    copying_.push_back(&open);
  } else {
    retire(open);
  }
}

void SlotPool::retire(OpenWindow& open) {
  advance(open, State::copying, State::unused);
  retiring_ = false;
  for (const Portion& portion : open.portions) free_slots_[portion.slot->device].push_back(portion.slot);
  unused_.push_back(&open);
  for (const Range stretch : run_.schedule.stretches_of(run_.schedule.windows[open.index]))
    bytes_done_ += stretch.size();
  done_[open.index] = true;
  std::uint32_t complete = windows_complete_;
  while (complete < done_.size() && done_[complete]) seconds_[++complete] = clock_.seconds();
  windows_complete_ = complete;
  if (!parked_.empty() || complete == done_.size()) changed_.notify_all();
}

}  // namespace fst
