#include "remote/command_output.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

#include "sys/cancel.hpp"
#include "sys/file.hpp"

namespace fst {
namespace {

/// It is killed unless it was waited for.
class Child {
 public:
  Child(std::string command, const File& output) {
    std::string shell = "sh";
    std::string flag = "-c";
    const std::array<char*, 4> arguments{shell.data(), flag.data(), command.data(), nullptr};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
    if (posix_spawn(&id_, "/bin/sh", &actions, nullptr, arguments.data(), environ) != 0) id_ = 0;
    posix_spawn_file_actions_destroy(&actions);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (id_ != 0 && kill(id_, SIGKILL) == 0) waitpid(id_, nullptr, 0);
  }

  /// A program that ignores SIGCHLD gets no status, and the output must then speak for itself.
  bool succeeds() {
    if (id_ == 0) return false;
    int status = 0;
    while (waitpid(id_, &status, WNOHANG) == 0) sleep_unless_cancelled(0.002);
    id_ = 0;
    return status == 0;
  }

 private:
  pid_t id_ = 0;
};

}  // namespace

std::optional<std::string> output_of_command(const std::string& command) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return std::nullopt;
  const File pipe(ends[0], "a pipe");
  Child child(command, File(ends[1], "a pipe"));
  std::string output;
  while (output.size() < MiB) {
    check_cancelled();
    pollfd readable{.fd = pipe.descriptor(), .events = POLLIN};
    if (poll(&readable, 1, cancel_interval.count()) <= 0) continue;
    std::array<char, 4 * KiB> piece{};
    const ssize_t got = read(pipe.descriptor(), piece.data(), piece.size());
    if (got == 0) return child.succeeds() ? std::optional(output) : std::nullopt;
    if (got < 0 && errno != EINTR) break;
    if (got > 0) output.append(piece.data(), got);
  }
  return std::nullopt;
}

}  // namespace fst
