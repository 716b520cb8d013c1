#include "transfer.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "gil.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace nb = nanobind;
using namespace std::chrono_literals;

namespace fst::python {
namespace {

[[noreturn]] void refuse_closed() {
  fail(Failure::usage, "the transfer is closed. Start another with the checkpoint's transfer().");
}

}  // namespace

/// Keeps the transfer from being destroyed under a thread that has released the GIL.
class ClosableTransfer::Use {
 public:
  explicit Use(ClosableTransfer& used) : used_(used) {
    leave_if_exiting();
    if (used_.closed_) refuse_closed();
    used_.users_.push_back(std::this_thread::get_id());
  }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;

  ~Use() {
    if (used_.closed_ && used_.users_.size() == 1) used_.finish_closing();
    used_.users_.erase(std::ranges::find(used_.users_, std::this_thread::get_id()));
  }

 private:
  ClosableTransfer& used_;
};

ClosableTransfer::ClosableTransfer(const Checkpoint& checkpoint, const Options& options) {
  const Unlocked unlocked;
  transfer_ = std::make_unique<Transfer>(checkpoint, options);
  last_report_ = transfer_->report();
  device_ = last_report_.ranks.at(0).device;
}

void ClosableTransfer::add(const Batch& batch, std::uintptr_t stream) {
  const Use use(*this);
  if (batch.device.value_or(device_) != device_) {
    fail(
        Failure::usage, "the destination of tensor {} is on {}, but the transfer is to {}. Start one for {}.",
        quote(batch.copies.front().tensor), name_of(*batch.device), name_of(device_), name_of(*batch.device));
  }
  {
    const Unlocked unlocked;
    transfer_->add(batch.copies, reinterpret_cast<GpuStream>(stream));
  }
  owners_.push_back(batch.owners);
}

void ClosableTransfer::wait(nb::handle progress) {
  const Use use(*this);
  // Only these are sure to be complete afterwards, since other threads may add more meanwhile.
  const std::vector<nb::object> covered = std::exchange(owners_, {});
  const Unlocked unlocked;
  transfer_->wait([&, watch = unlocked.watcher(progress)](const Progress& now) {
    watch(now);
    if (closed_) refuse_closed();
  });
}

Report ClosableTransfer::report() {
  if (closed_) return last_report_;
  const Use use(*this);
  const Unlocked unlocked;
  return transfer_->report();
}

void ClosableTransfer::close() {
  closed_ = true;
  const auto this_thread = std::this_thread::get_id();
  if (std::ranges::count(users_, this_thread) > 0) return;
  if (getpid() != process_) users_.clear();  // they are the parent's threads
  if (users_.empty()) {
    users_.push_back(this_thread);
    finish_closing();
    users_.clear();
  }
  // The last user finishes the closing. At exit, one that is left is stuck, and never will.
  while (!users_.empty() && !is_exiting()) {
    const Unlocked unlocked(std::nothrow);
    std::this_thread::sleep_for(1ms);
  }
}

void ClosableTransfer::finish_closing() {
  if (std::unique_ptr<Transfer> closing = std::move(transfer_)) {
    std::optional<Report> report;
    {
      const Unlocked unlocked(std::nothrow);
      try {
        report = closing->report();
      } catch (const Error&) {  // it has failed, or it belongs to the parent of a fork
        report.reset();
      }
      closing.reset();
    }
    if (report) last_report_ = std::move(*report);
  }
  const std::vector<nb::object> released = std::exchange(owners_, {});
}

}  // namespace fst::python
