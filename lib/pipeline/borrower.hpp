// Has a GPU read windows from the page cache in place, into their slots' staging memory, so that no CPU
// copies them. It stands in for a read, and one window is under way at a time.
#pragma once

#include <cstdint>
#include <memory>

#include "pipeline/slot_pool.hpp"

namespace fst {

/// Belongs to one thread, since the driver pins memory for one at a time.
class Borrower {
 public:
  Borrower(const Run& run, SlotPool& pool) : run_(run), pool_(pool) {}

  /// False once borrowing has turned out to be impossible, or to wait for the host program.
  [[nodiscard]] bool is_willing() const { return is_willing_; }
  [[nodiscard]] bool has_loan() const { return loan_ != nullptr; }

  /// Pins the task's window while the last one crosses the bus, and then sends it. Gives the bytes sent,
  /// which are none if the pool must have the window read after all.
  std::uint64_t borrow(const Task& task);

  /// Waits for the window that is under way, and finishes its task.
  void settle();

 private:
  std::shared_ptr<const std::byte> pin(const Window& window);
  void return_loan();

  const Run& run_;
  SlotPool& pool_;
  bool is_willing_ = true;
  unsigned slow_pins_ = 0;     ///< in a row
  unsigned slow_returns_ = 0;  ///< likewise
  Task task_;
  std::shared_ptr<const std::byte> loan_;
  std::unique_ptr<Queue> queue_;  // last, so that its copy ends before the pages go
};

}  // namespace fst
