// A Transfer that keeps Python's arrays alive for as long as it may write to them.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "batch.hpp"
#include "fst/fst.hpp"

namespace fst::python {

/// Any thread may close it, also while others wait. The GIL guards its members.
class ClosableTransfer {
 public:
  ClosableTransfer(const Checkpoint& checkpoint, const Options& options);
  ~ClosableTransfer() { close(); }

  [[nodiscard]] DeviceId device() const { return device_; }
  void add(const Batch& batch, std::uintptr_t stream);
  void wait(nanobind::handle progress);
  [[nodiscard]] Report report();

  /// Returns when nothing more is written. From a progress callback, the wait that called it sees to that.
  void close();

 private:
  class Use;
  void finish_closing();

  std::unique_ptr<Transfer> transfer_;
  DeviceId device_;
  std::vector<nanobind::object> owners_;  ///< of the memory that no wait has taken charge of
  std::vector<std::thread::id> users_;    ///< the threads that are in a call to `transfer_`
  std::atomic<bool> closed_ = false;
  Report last_report_;
  pid_t process_ = getpid();
};

}  // namespace fst::python
