#include "sys/roll_call.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <map>

namespace fst {
namespace {

constexpr unsigned seat_count = 64;
constexpr std::chrono::milliseconds count_lasts{10};

File make_socket() { return {socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "a socket"}; }

/// Calls bind or connect, and gives its errno.
int at_seat(decltype(connect) call, const File& socket, const std::string& name, unsigned seat) {
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format_to_n(&address.sun_path[1], sizeof address.sun_path - 1, "{}/{}", name, seat);
  return call(socket.descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ? 0
                                                                                                     : errno;
}

std::string socket_name(std::string_view topic) {
  return fmt::format("fst/{}/{:x}", geteuid(), std::hash<std::string_view>{}(topic));
}

std::mutex joined_mutex;
// Never destroyed, since a thread may still load at exit.
auto* joined = new std::map<std::string, std::weak_ptr<RollCall>>;

// A forked child is another process, and takes seats of its own.
[[maybe_unused]] const int roll_call_fork_handlers =
    pthread_atfork([] { joined_mutex.lock(); }, [] { joined_mutex.unlock(); },
                   [] {
                     joined->clear();
                     joined_mutex.unlock();
                   });

}  // namespace

std::shared_ptr<RollCall> RollCall::join(std::string_view topic) {
  const std::string name = socket_name(topic);
  const std::lock_guard lock(joined_mutex);
  std::erase_if(*joined, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<RollCall> call = (*joined)[name].lock();
  if (!call) (*joined)[name] = call = std::make_shared<RollCall>(name);
  return call;
}

RollCall::RollCall(std::string name) : name_(std::move(name)), seat_(make_socket()) {
  shutdown(seat_.descriptor(), SHUT_RDWR);
  while (seat_number_ < seat_count && at_seat(bind, seat_, name_, seat_number_) == EADDRINUSE) ++seat_number_;
}

unsigned RollCall::count() {
  const std::lock_guard lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (now < counted_at_ + count_lasts) return count_;
  counted_at_ = now;
  count_ = 1;
  const File probe = make_socket();
  for (unsigned seat = 0; seat < seat_count; ++seat) {
    if (seat != seat_number_ && at_seat(connect, probe, name_, seat) == 0) ++count_;
  }
  return count_;
}

std::optional<File> take_only_seat(std::string_view topic) {
  File seat = make_socket();
  shutdown(seat.descriptor(), SHUT_RDWR);
  if (at_seat(bind, seat, socket_name(topic), 0) == EADDRINUSE) return std::nullopt;
  return seat;
}

}  // namespace fst
