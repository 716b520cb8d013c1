// Lets code that waits for a network learn that its work is no longer wanted, however deep it was called.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <stop_token>

namespace fst {

/// No Error, so that nothing takes it for a fault of the checkpoint.
struct Cancelled : std::exception {
  [[nodiscard]] const char* what() const noexcept override { return "the work was cancelled"; }
};

/// While it lives, check_cancelled on this thread calls `check`, which cancels by throwing. Scopes nest.
class CancelScope {
 public:
  explicit CancelScope(std::function<void()> check);
  /// Throws Cancelled once a stop is requested.
  explicit CancelScope(const std::stop_token& stop);
  CancelScope(const CancelScope&) = delete;
  CancelScope& operator=(const CancelScope&) = delete;
  ~CancelScope();

 private:
  friend void check_cancelled();

  std::function<void()> check_;
  const CancelScope* outer_;
};

/// Whatever waits calls check_cancelled at least this often.
constexpr std::chrono::milliseconds cancel_interval{20};

void check_cancelled();

void sleep_unless_cancelled(double seconds);

}  // namespace fst
