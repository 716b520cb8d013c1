// Hands out a run's work. Threads fill a window's slots together, a chunk each, so that a chunk stays in its
// thread's cache for the CRC while the copy that follows is large enough to fill the bus.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <stop_token>
#include <vector>

#include "pipeline/open_window.hpp"
#include "pipeline/run.hpp"
#include "pipeline/slot.hpp"
#include "sys/stopwatch.hpp"

namespace fst {

struct Task {
  enum class Kind : std::uint8_t { none, read, borrow, deliver, retire };

  Kind kind = Kind::none;
  OpenWindow* window = nullptr;
  Range range;           ///< of the file, for a read
  unsigned portion = 0;  ///< for a read on Path::direct
};

/// What a thread can take on, besides delivering and retiring.
struct Readiness {
  bool reads = false;
  bool borrows = false;
  bool waits = false;  ///< it has nothing else to do, so no task means that it is no longer needed
};

class SlotPool {
 public:
  SlotPool(const Run& run, SlotsByDevice& slots);

  /// The most urgent task.
  Task next(Readiness ready, const std::stop_token& stop);

  void finish(const Task& task);

  /// Has threads read what the borrower leaves of its task's window. With no bytes borrowed, that ends the
  /// task.
  void read_rest(const Task& task, std::uint64_t borrowed_bytes);

  /// From now on the borrower is a thread like any other.
  void end_borrowing();

  /// How many of the first windows are complete; they finish in any order.
  [[nodiscard]] std::uint32_t windows_complete() const { return windows_complete_; }
  [[nodiscard]] std::uint64_t bytes_done() const { return bytes_done_; }

  /// When that many windows were complete. Ask only once the workers have ended.
  [[nodiscard]] double seconds_at(std::uint32_t windows) const { return seconds_[windows]; }

 private:
  Task find_task(Readiness ready);
  Task take_delivery();
  Task take_read();
  Task take_retirement();
  [[nodiscard]] bool is_winding_down() const;
  [[nodiscard]] bool can_start_window() const;
  [[nodiscard]] bool can_deliver(const OpenWindow& open) const;
  OpenWindow& start_window();
  void queue_reads(OpenWindow& open, std::span<const Range> stretches);
  void retire(OpenWindow& open);

  const Run& run_;
  Stopwatch clock_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<std::vector<Slot*>> free_slots_;     ///< by device
  std::vector<std::vector<unsigned>> free_areas_;  ///< likewise
  std::deque<OpenWindow> windows_;
  std::vector<OpenWindow*> unused_;
  std::vector<OpenWindow*> parked_;
  std::deque<OpenWindow*> copying_;
  std::deque<OpenWindow*> filling_;  ///< those with reads that no thread has taken
  bool is_borrowing_;
  bool retiring_ = false;
  std::uint32_t next_window_ = 0;
  std::vector<bool> done_;
  std::vector<double> seconds_;
  std::atomic<std::uint32_t> windows_complete_ = 0;
  std::atomic<std::uint64_t> bytes_done_ = 0;
};

}  // namespace fst
