#include "io/mapping.hpp"

#include <pthread.h>

#include <cerrno>
#include <csetjmp>
#include <csignal>
#include <mutex>

namespace fst {
namespace {

struct Visit {
  const std::byte* begin;
  const std::byte* end;
  const std::byte* volatile fault = nullptr;
  sigjmp_buf escape{};
};

thread_local Visit* volatile current_visit = nullptr;
std::mutex handler_mutex;
unsigned living_guards = 0;

// A child that inherited the mutex locked would wait for ever. It may inherit the handler, which is harmless.
[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { handler_mutex.lock(); }, [] { handler_mutex.unlock(); }, [] { handler_mutex.unlock(); });

void on_bus_error(int /*signal*/, siginfo_t* info, void* /*context*/) {
  const bool is_fault = info->si_code > 0;
  const auto* address = static_cast<const std::byte*>(info->si_addr);
  if (Visit* visit = current_visit;
      is_fault && visit != nullptr && address >= visit->begin && address < visit->end) {
    visit->fault = address;
    siglongjmp(visit->escape, 1);
  }
  std::signal(SIGBUS, SIG_DFL);
  if (!is_fault) raise(SIGBUS);  // a fault comes again by itself
}

struct sigaction current_handler() {
  struct sigaction current{};
  sigaction(SIGBUS, nullptr, &current);
  return current;
}

void unblock_bus_error() {
  sigset_t bus_error;
  sigemptyset(&bus_error);
  sigaddset(&bus_error, SIGBUS);
  pthread_sigmask(SIG_UNBLOCK, &bus_error, nullptr);
}

}  // namespace

MappingGuard::MappingGuard() {
  unblock_bus_error();
  const std::lock_guard lock(handler_mutex);
  ++living_guards;
  if (current_handler().sa_handler != SIG_DFL) return;
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, nullptr);
}

MappingGuard::~MappingGuard() {
  const std::lock_guard lock(handler_mutex);
  if (--living_guards == 0 && is_armed()) std::signal(SIGBUS, SIG_DFL);
}

bool MappingGuard::is_armed() const { return current_handler().sa_sigaction == on_bus_error; }

void MappingGuard::visit(const OpenFile& file, const std::function<void(const std::byte*)>& visitor) const {
  Visit visit{file.mapped(), file.mapped() + file.size()};
  const struct Leave {
    ~Leave() { current_visit = nullptr; }
  } leave;
  if (sigsetjmp(visit.escape, 0) != 0) {
    unblock_bus_error();  // the handler blocked it, and saving the mask would cost every visit a system call
    const std::uint64_t offset = visit.fault - visit.begin;
    fail_read(file.file().path(), offset, offset >= file.file().identity().size ? 0 : EIO);
  }
  current_visit = &visit;
  visitor(visit.begin);
}

}  // namespace fst
