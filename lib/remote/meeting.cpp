#include "remote/meeting.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "sys/cancel.hpp"
#include "sys/stopwatch.hpp"

namespace fst {
namespace {

constexpr double seconds_to_meet = 2;

/// A socket on which `call`, bind or connect, has succeeded; or a closed file.
File socket_at(decltype(connect) call, const std::string& name) {
  File socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "a socket");
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  if (call(socket.descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) return {};
  return socket;
}

File listen_at(const std::string& name) {
  File socket = socket_at(bind, name);
  return listen(socket.descriptor(), SOMAXCONN) == 0 ? std::move(socket) : File();
}

/// Anybody can bind or call an abstract name, and what passes here becomes weights.
bool is_of_this_user(const File& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.descriptor(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

bool becomes_readable(const File& socket) {
  pollfd readable{.fd = socket.descriptor(), .events = POLLIN};
  return poll(&readable, 1, cancel_interval.count()) > 0;
}

/// One byte, and room for one descriptor.
struct Envelope {
  Envelope() = default;
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

void send_descriptor(const File& socket, int descriptor) {
  Envelope envelope;
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_len = CMSG_LEN(sizeof descriptor);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  sendmsg(socket.descriptor(), &envelope.message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

File receive_descriptor(const File& socket) {
  Envelope envelope;
  if (recvmsg(socket.descriptor(), &envelope.message, MSG_CMSG_CLOEXEC) != 1) return {};
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  int descriptor = -1;
  if (header != nullptr && header->cmsg_type == SCM_RIGHTS)
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
  return {descriptor, "shared memory"};
}

File make_memory(std::uint64_t bytes) {
  // Going past that limit raises a signal.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < bytes) return {};
  File memory(memfd_create("fst", MFD_CLOEXEC), "shared memory");
  return ftruncate(memory.descriptor(), static_cast<off_t>(bytes)) == 0 ? std::move(memory) : File();
}

}  // namespace

std::unique_ptr<Meeting> Meeting::join(const std::string& topic, std::uint64_t bytes,
                                       const std::function<void(std::byte*)>& prepare) {
  std::unique_ptr<Meeting> meeting(
      new Meeting(fmt::format("fst/{}/memory/{:x}", geteuid(), std::hash<std::string>{}(topic)), bytes));
  for (const Stopwatch clock; meeting->memory_ == nullptr; check_cancelled()) {
    if (clock.seconds() > seconds_to_meet) return nullptr;
    meeting->listener_ = listen_at(meeting->name_);
    if (meeting->listener_.descriptor() >= 0) {
      if (!meeting->map(make_memory(bytes))) return nullptr;
      prepare(meeting->memory_);
    } else if (const File host = socket_at(connect, meeting->name_); host.descriptor() >= 0) {
      if (!is_of_this_user(host)) return nullptr;
      while (!becomes_readable(host) && clock.seconds() < seconds_to_meet) check_cancelled();
      File shared = receive_descriptor(host);  // none if its host has just left
      if (shared.descriptor() >= 0 && !meeting->map(std::move(shared))) return nullptr;
    } else {
      sleep_unless_cancelled(0.002);
    }
  }
  meeting->server_ = std::jthread([self = meeting.get()](const std::stop_token& stop) { self->serve(stop); });
  return meeting;
}

Meeting::~Meeting() {
  server_ = {};
  if (memory_ != nullptr) munmap(memory_, bytes_);
}

bool Meeting::map(File shared) {
  shared_file_ = std::move(shared);
  const std::string path = fmt::format("/proc/self/fd/{}", shared_file_.descriptor());
  own_file_ = File(open(path.c_str(), O_RDWR | O_CLOEXEC), "shared memory");
  if (own_file_.descriptor() < 0 || own_file_.identity().size != bytes_) return false;
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, shared_file_.descriptor(), 0);
  if (memory != MAP_FAILED) memory_ = static_cast<std::byte*>(memory);
  return memory_ != nullptr;
}

void Meeting::serve(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    if (listener_.descriptor() < 0) listener_ = listen_at(name_);
    if (!becomes_readable(listener_)) continue;  // without a listener, that only waits
    const File guest(accept4(listener_.descriptor(), nullptr, nullptr, SOCK_CLOEXEC), "a socket");
    if (is_of_this_user(guest)) send_descriptor(guest, shared_file_.descriptor());
  }
}

}  // namespace fst
