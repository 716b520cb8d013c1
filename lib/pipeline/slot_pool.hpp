// Hands out a load's work. Threads fill a slot together, a chunk each, so that a read stays in its thread's
// cache for the CRC while the copy that follows is large enough to fill the bus.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <vector>

#include "backends/backend.hpp"
#include "schedule/schedule.hpp"
#include "sys/stopwatch.hpp"

namespace fst {

/// Room for one window: free, reading, parked until earlier windows are complete, or copying.
struct Slot {
  unsigned index = 0;
  std::shared_ptr<std::byte> memory;  ///< on the host
  std::uint64_t memory_bytes = 0;
  std::shared_ptr<void> pinned;                ///< from its first delivery on
  std::vector<std::unique_ptr<Queue>> queues;  ///< by device
  std::vector<std::shared_ptr<void>> gds_buffers;

  std::uint32_t window = 0;
  std::byte* data = nullptr;     ///< where the window's first byte is on the host; null if it never is
  bool in_place = false;         ///< `data` is in the tensors' own memory
  std::uint32_t window_crc = 0;  ///< the linear part, summed by the readers if the window converts
  std::uint64_t reads_left = 0;
};

struct Task {
  enum class Kind : std::uint8_t { none, read, deliver, retire };

  Kind kind = Kind::none;
  Slot* slot = nullptr;
  std::uint64_t begin = 0;  ///< the file range of a read
  std::uint64_t end = 0;
};

class SlotPool {
 public:
  /// With `read_bytes` of 0, windows go to delivery unread.
  SlotPool(const Schedule& schedule, std::span<Slot> slots, std::uint64_t read_bytes);

  /// The most urgent task. With `may_wait`, none means that this thread is no longer needed.
  Task next(bool may_read, bool may_wait, const std::stop_token& stop);

  void finish(const Task& task);

  /// How many of the first windows are complete; they finish in any order.
  [[nodiscard]] std::uint32_t steps_complete() const { return steps_complete_; }
  [[nodiscard]] std::uint64_t bytes_done() const { return bytes_done_; }

  /// When that many windows were complete. Ask only once the workers have ended.
  [[nodiscard]] double seconds_at(std::uint32_t windows) const { return seconds_[windows]; }

 private:
  Task find_task(bool may_read);
  [[nodiscard]] bool is_winding_down() const;
  void start_step();
  void retire(Slot& slot);

  const Schedule& schedule_;
  std::uint64_t read_bytes_;
  Stopwatch clock_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<Slot*> free_;
  std::vector<Slot*> parked_;
  std::deque<Slot*> copying_;
  Slot* filling_ = nullptr;  ///< has chunks that no thread has taken, from `unread_` on
  std::uint64_t unread_ = 0;
  bool retiring_ = false;
  std::uint32_t next_step_ = 0;
  std::vector<bool> done_;
  std::vector<double> seconds_;
  std::atomic<std::uint32_t> steps_complete_ = 0;
  std::atomic<std::uint64_t> bytes_done_ = 0;
};

}  // namespace fst
