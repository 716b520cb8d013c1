// Has a GPU read windows from the page cache in place, so that no CPU copies them. One thread does this,
// since the driver pins memory for one at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "pipeline/open_window.hpp"

namespace fst {

class Borrower {
 public:
  explicit Borrower(const Run& run) : run_(run) {}

  /// False once borrowing has turned out to be impossible or slow.
  [[nodiscard]] bool is_willing() const { return is_willing_; }

  /// Pins the window's bytes where they are. Null if they must be read.
  std::shared_ptr<const std::byte> borrow(const OpenWindow& open);

  /// The window that must be complete before the next loan is put to use.
  [[nodiscard]] std::optional<std::uint32_t> last_window() const { return last_window_; }

  /// Returns the last loan, and gives the new one to the window's slot, which outlives any copy from it.
  void exchange(OpenWindow& open, std::shared_ptr<const std::byte> loan);

 private:
  const Run& run_;
  bool is_willing_ = true;
  std::optional<std::uint32_t> last_window_;
  Slot* last_slot_ = nullptr;
  unsigned slow_returns_ = 0;
};

}  // namespace fst
