#include "gil.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace nb = nanobind;
using namespace std::chrono_literals;

namespace fst::python {
namespace {

/// A thread that is stuck in its progress callback, or in a read, must not keep the program from ending.
constexpr auto exit_patience = 3s;

bool exiting = false;  // guarded by the GIL
thread_local bool this_thread_exits = false;
std::atomic<int> unlocked_scopes = 0;
thread_local int own_unlocked_scopes = 0;

// Only the thread that forks lives on in the child.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { unlocked_scopes = own_unlocked_scopes; });

/// Runs Python's C functions. If Python ends the thread inside them, it sleeps until the process is gone.
/// Inlined into a noexcept caller, the compiler could skip the destructor on the way to std::terminate.
template <class Call>
[[gnu::noinline]] void or_sleep_forever(Call call) {
  struct Sleeper {
    bool returned = false;
    ~Sleeper() {
      while (!returned) pause();
    }
  } sleeper;
  call();
  sleeper.returned = true;
}

class Relocked {
 public:
  explicit Relocked(PyThreadState* thread) {
    or_sleep_forever([&] { PyEval_RestoreThread(thread); });
  }
  Relocked(const Relocked&) = delete;
  Relocked& operator=(const Relocked&) = delete;
  ~Relocked() { PyEval_SaveThread(); }
};

}  // namespace

Unlocked::Unlocked() {
  leave_if_exiting();
  release();
}

Unlocked::Unlocked(std::nothrow_t) noexcept {
  if (!exiting || this_thread_exits) release();
}

void Unlocked::release() noexcept {
  ++unlocked_scopes;
  ++own_unlocked_scopes;
  thread_ = PyEval_SaveThread();
}

Unlocked::~Unlocked() {
  if (thread_ == nullptr) return;
  or_sleep_forever([&] { PyEval_RestoreThread(thread_); });
  --own_unlocked_scopes;
  --unlocked_scopes;
}

OnProgress Unlocked::watcher(nb::handle callback) const {
  return [thread = thread_, callback](const Progress& progress) {
    const Relocked locked(thread);
    leave_if_exiting();
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (callback.is_none()) return;
    const nb::tuple arguments = nb::make_tuple(nb::str(progress.stage.data(), progress.stage.size()),
                                               progress.done_bytes, progress.total_bytes);
    PyObject* result = nullptr;
    or_sleep_forever([&] { result = PyObject_CallObject(callback.ptr(), arguments.ptr()); });
    if (result == nullptr) throw nb::python_error();
    Py_DECREF(result);
  };
}

bool is_exiting() { return exiting; }

void leave_if_exiting() {
  if (!exiting || this_thread_exits) return;
  PyErr_SetNone(PyExc_SystemExit);
  throw nb::python_error();
}

void begin_exit() {
  exiting = this_thread_exits = true;
  const auto deadline = std::chrono::steady_clock::now() + exit_patience;
  while (unlocked_scopes > own_unlocked_scopes && std::chrono::steady_clock::now() < deadline) {
    const Unlocked unlocked;
    std::this_thread::sleep_for(1ms);
  }
}

}  // namespace fst::python
