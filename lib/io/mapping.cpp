#include "io/mapping.hpp"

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
struct sigaction previous_handler{};

void on_bus_error(int /*signal*/, siginfo_t* info, void* /*context*/) {
  const bool is_fault = info->si_code > 0;
  const auto* address = static_cast<const std::byte*>(info->si_addr);
  if (Visit* visit = current_visit;
      is_fault && visit != nullptr && address >= visit->begin && address < visit->end) {
    visit->fault = address;
    siglongjmp(visit->escape, 1);
  }
  sigaction(SIGBUS, &previous_handler, nullptr);
  if (!is_fault) raise(SIGBUS);  // a fault comes again by itself
}

}  // namespace

MappingGuard::MappingGuard() {
  sigset_t bus_error;
  sigemptyset(&bus_error);
  sigaddset(&bus_error, SIGBUS);
  pthread_sigmask(SIG_UNBLOCK, &bus_error, nullptr);

  const std::lock_guard lock(handler_mutex);
  if (living_guards++ > 0) return;
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;  // so the jump needn't restore the signal mask
  sigaction(SIGBUS, &action, &previous_handler);
}

MappingGuard::~MappingGuard() {
  const std::lock_guard lock(handler_mutex);
  if (--living_guards > 0) return;
  struct sigaction current{};
  sigaction(SIGBUS, nullptr, &current);
  // The program may have installed a handler of its own since.
  if (current.sa_sigaction == on_bus_error) sigaction(SIGBUS, &previous_handler, nullptr);
}

void MappingGuard::visit(const OpenFile& file, const std::function<void(const std::byte*)>& visitor) const {
  Visit visit{file.mapped(), file.mapped() + file.size()};
  const struct Leave {
    ~Leave() { current_visit = nullptr; }
  } leave;
  if (sigsetjmp(visit.escape, 0) != 0) {
    const std::uint64_t offset = visit.fault - visit.begin;
    fail_read(file.file().path(), offset, offset >= file.file().identity().size ? 0 : EIO);
  }
  current_visit = &visit;
  visitor(visit.begin);
}

}  // namespace fst
