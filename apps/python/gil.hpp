// Letting go of the GIL in a way that survives the interpreter's exit.
//
// Python ends a daemon thread that asks for the GIL during its shutdown by unwinding the thread's stack,
// which aborts the process if C++ frames are on it. A load that ran on would also meet a GPU runtime that is
// being torn down. So the loads of other threads are cancelled before the shutdown starts.
#pragma once

#include <nanobind/nanobind.h>

#include <new>

#include "fst/progress.hpp"

namespace fst::python {

/// Releases the GIL for as long as it lives.
class Unlocked {
 public:
  /// Raises SystemExit, which ends a thread quietly, if another thread has called begin_exit.
  Unlocked();
  /// For cleaning up. After begin_exit it keeps the GIL, so that the shutdown cannot overtake it.
  explicit Unlocked(std::nothrow_t) noexcept;
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

  /// Runs signal handlers, so that Ctrl-C cancels the work, and then `callback` unless it is None.
  [[nodiscard]] OnProgress watcher(nanobind::handle callback) const;

 private:
  void release() noexcept;

  PyThreadState* thread_ = nullptr;
};

/// Whether any thread has called begin_exit.
bool is_exiting();

/// Raises SystemExit if another thread has called begin_exit.
void leave_if_exiting();

/// Cancels what other threads are waiting for in this module, and waits for them to return to Python.
void begin_exit();

}  // namespace fst::python
