#include "sys/cancel.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "sys/stopwatch.hpp"

namespace fst {
namespace {

thread_local const CancelScope* innermost_scope = nullptr;

}  // namespace

CancelScope::CancelScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost_scope, this)) {}

CancelScope::CancelScope(const std::stop_token& stop)
    : CancelScope([stop] {
        if (stop.stop_requested()) throw Cancelled();
      }) {}

CancelScope::~CancelScope() { innermost_scope = outer_; }

void check_cancelled() {
  for (const CancelScope* scope = innermost_scope; scope != nullptr; scope = scope->outer_) scope->check_();
}

void sleep_unless_cancelled(double seconds) {
  using Seconds = std::chrono::duration<double>;
  for (const Stopwatch clock; clock.seconds() < seconds; check_cancelled())
    std::this_thread::sleep_for(std::min<Seconds>(cancel_interval, Seconds(seconds - clock.seconds())));
}

}  // namespace fst
