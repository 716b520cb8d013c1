#include "bench/forked_job.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/text.hpp"

namespace fst::bench {
namespace {

/// One end of a socket pair, which carries whole messages.
class Line {
 public:
  Line(File socket, unsigned other_rank) : socket_(std::move(socket)), other_rank_(other_rank) {}

  void send(std::string_view message) const {
    const std::uint64_t length = message.size();
    const std::string framed = std::string(reinterpret_cast<const char*>(&length), sizeof length) += message;
    for (std::string_view rest = framed; !rest.empty();)
      rest.remove_prefix(bytes_moved(::send(socket_.descriptor(), rest.data(), rest.size(), MSG_NOSIGNAL)));
  }

  [[nodiscard]] std::string receive(const std::function<void()>& poll) const {
    std::uint64_t length = 0;
    fill(std::as_writable_bytes(std::span(&length, 1)), poll);
    std::string message(length, '\0');
    fill(std::as_writable_bytes(std::span(message)), poll);
    return message;
  }

 private:
  void fill(std::span<std::byte> rest, const std::function<void()>& poll) const {
    constexpr int milliseconds_between_polls = 50;
    while (!rest.empty()) {
      poll();
      if (pollfd wanted{socket_.descriptor(), POLLIN, 0}; ::poll(&wanted, 1, milliseconds_between_polls) > 0)
        rest = rest.subspan(bytes_moved(recv(socket_.descriptor(), rest.data(), rest.size(), 0)));
    }
  }

  [[nodiscard]] std::size_t bytes_moved(ssize_t result) const {
    if (result > 0) return result;
    if (result < 0 && errno == EINTR) return 0;
    fail(Failure::system,
         "the process of rank {} ended in the middle of the benchmark. If it gave no reason, look in dmesg "
         "for "
         "a lack of memory.",
         other_rank_);
  }

  File socket_;
  unsigned other_rank_;
};

/// The first process has a line to each of the others, and passes every message on.
class ForkedJob final : public Transport {
 public:
  explicit ForkedJob(unsigned size) : size_(size) {
    while (rank_ == 0 && children_.size() + 1 < size_) add_process();
  }

  [[nodiscard]] unsigned rank() const override { return rank_; }
  [[nodiscard]] unsigned size() const override { return size_; }

  std::vector<std::string> gather(std::string message, const std::function<void()>& poll) override {
    std::vector<std::string> all;
    if (rank_ > 0) {
      lines_.front().send(message);
      while (all.size() < size_) all.push_back(lines_.front().receive(poll));
      return all;
    }
    all.push_back(std::move(message));
    for (const Line& line : lines_) all.push_back(line.receive(poll));
    for (const Line& line : lines_) {
      for (const std::string& one : all) line.send(one);
    }
    return all;
  }

  void finish() override {
    for (const pid_t child : children_) waitpid(child, nullptr, 0);
  }

  void abort(int /*exit_code*/) override {
    for (const pid_t child : children_) kill(child, SIGKILL);
    finish();
  }

 private:
  void add_process() {
    const unsigned rank = children_.size() + 1;
    std::array<int, 2> ends{};
    const pid_t child = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0 ? fork() : -1;
    if (child < 0) {
      const std::string reason = errno_text(errno);
      abort(1);
      fail(Failure::system, "cannot start the process of rank {}: {}. Lower --tp, or raise the ulimit.", rank,
           reason);
    }
    File first_end(ends[0], "a socket");
    File other_end(ends[1], "a socket");
    if (child > 0) {
      children_.push_back(child);
      lines_.emplace_back(std::move(first_end), rank);
      return;
    }
    rank_ = rank;
    children_.clear();
    lines_.clear();
    lines_.emplace_back(std::move(other_end), 0);
    // The first process speaks for the job, and cleans up for it when it is interrupted.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::signal(SIGINT, SIG_IGN);
    dup2(File::open_for_writing("/dev/null").descriptor(), STDOUT_FILENO);
  }

  unsigned rank_ = 0;
  unsigned size_;
  std::vector<pid_t> children_;
  std::vector<Line> lines_;
};

}  // namespace

Transport* fork_job(unsigned size) {
  // Never destroyed, or the others would find their lines closed, and complain, before they are killed.
  static auto* job = new ForkedJob(size);
  return job;
}

}  // namespace fst::bench
