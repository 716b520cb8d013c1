#include "selftest/runner.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <utility>

#include "sys/fail.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst::selftest {
namespace {

/// A device that has hung so often would only make its owner wait for each further check.
constexpr unsigned most_hangs = 2;

Outcome attempt(const Check& check) {
  try {
    return {.text = check.run()};
  } catch (const Error& error) {
    return {Outcome::End::threw, error.failure(), error.what()};
  } catch (const std::exception& error) {
    return {Outcome::End::threw, Failure::system, printable(error.what())};
  }
}

/// What precedes an outcome's text in the pipe.
struct Envelope {
  std::uint32_t text_bytes;
  Outcome::End end;
  Failure failure;
};

void send_outcome(const File& pipe, const Outcome& outcome) {
  const Envelope envelope{static_cast<std::uint32_t>(outcome.text.size()), outcome.end, outcome.failure};
  const std::string message =
      std::string(reinterpret_cast<const char*>(&envelope), sizeof envelope) + outcome.text;
  for (std::string_view rest = message; !rest.empty();) {
    const ssize_t sent = write(pipe.descriptor(), rest.data(), rest.size());
    if (sent < 0 && errno != EINTR) _exit(1);
    if (sent > 0) rest.remove_prefix(sent);
  }
}

enum class Arrival : std::uint8_t { complete, closed, late };

Arrival receive(const File& pipe, std::span<std::byte> rest, double seconds,
                const std::function<void()>& poll) {
  // Waits are counted, since a clock would run on while the job is suspended.
  constexpr int wait_milliseconds = 50;
  for (double waited = 0; !rest.empty();) {
    poll();
    if (pollfd wanted{pipe.descriptor(), POLLIN, 0}; ::poll(&wanted, 1, wait_milliseconds) <= 0) {
      waited += wait_milliseconds / 1000.0;
      if (waited >= seconds) return Arrival::late;
      continue;
    }
    const ssize_t got = read(pipe.descriptor(), rest.data(), rest.size());
    if (got == 0 || (got < 0 && errno != EINTR)) return Arrival::closed;
    if (got > 0) rest = rest.subspan(got);
  }
  return Arrival::complete;
}

std::string describe_death(std::optional<int> status) {
  if (!status) return "its process stopped answering";
  if (WIFSIGNALED(*status)) return fmt::format("its process crashed ({})", strsignal(WTERMSIG(*status)));
  return fmt::format("its process ended, with exit code {}", WEXITSTATUS(*status));
}

/// A runtime gives its reason on standard error before it aborts.
std::string quote_output(const File& output) {
  constexpr std::uint64_t most_bytes = 1000;
  const std::uint64_t size = output.identity().size;
  std::string text(std::min(size, most_bytes), '\0');
  output.read(size - text.size(), std::as_writable_bytes(std::span(text)));
  std::string quoted;
  for (const std::string_view line : split(text, '\n')) {
    if (!trim(line).empty()) quoted += "\n> " + printable(trim(line));
  }
  return quoted;
}

}  // namespace

Runner::Runner(std::vector<Check> checks, std::optional<double> timeout_seconds, std::function<void()> poll)
    : checks_(std::move(checks)), timeout_seconds_(timeout_seconds), poll_(std::move(poll)) {
  if (timeout_seconds_ && !done()) start_child();
}

Outcome Runner::next() {
  poll_();
  if (!timeout_seconds_) return attempt(checks_.at(next_++));
  Outcome outcome{.end = Outcome::End::not_run, .text = "earlier checks hung"};
  if (hangs_ < most_hangs) {
    if (child_ == 0) start_child();
    outcome = await_child();
  }
  ++next_;
  return outcome;
}

void Runner::start_child() {
  // If whoever started this process ignores the signal, children vanish without a status.
  std::signal(SIGCHLD, SIG_DFL);
  std::array<int, 2> ends{-1, -1};
  output_ = File(memfd_create("output", MFD_CLOEXEC), "a check's output");
  const bool ready = output_.descriptor() >= 0 && pipe2(ends.data(), O_CLOEXEC) == 0;
  const pid_t child = ready ? fork() : -1;
  const int error = errno;
  outcomes_ = File(ends[0], "a pipe");
  const File childs_end(ends[1], "a pipe");
  if (child < 0)
    fail(Failure::system, "cannot start a process for the checks: {}. Raise the ulimit, or use --in-process.",
         errno_text(error));
  if (child == 0) work_as_child(childs_end);
  child_ = child;
}

void Runner::work_as_child(const File& pipe) const {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core_file{};
  setrlimit(RLIMIT_CORE, &no_core_file);
  dup2(output_.descriptor(), STDOUT_FILENO);
  dup2(output_.descriptor(), STDERR_FILENO);
  try {
    for (const Check& check : std::span(checks_).subspan(next_)) {
      if (ftruncate(STDERR_FILENO, 0) == 0) lseek(STDERR_FILENO, 0, SEEK_SET);
      const Outcome outcome = attempt(check);
      send_outcome(pipe, outcome);
      if (outcome.end != Outcome::End::held) break;
    }
  } catch (...) {
    _exit(1);  // unwinding any further would destroy what belongs to the parent
  }
  _exit(0);
}

Outcome Runner::await_child() {
  Envelope envelope{};
  std::string text;
  Arrival arrival =
      receive(outcomes_, std::as_writable_bytes(std::span(&envelope, 1)), *timeout_seconds_, poll_);
  if (arrival == Arrival::complete) {
    text.resize(envelope.text_bytes);
    arrival = receive(outcomes_, std::as_writable_bytes(std::span(text)), *timeout_seconds_, poll_);
  }
  if (arrival == Arrival::complete && envelope.end == Outcome::End::held) return {.text = text};

  const std::optional<int> status = stop_child();
  if (arrival == Arrival::complete) return {envelope.end, envelope.failure, text + quote_output(output_)};
  if (arrival == Arrival::late) {
    ++hangs_;
    text = fmt::format("it hung, or needs a --timeout of more than {} s", *timeout_seconds_);
  } else {
    text = describe_death(status);
  }
  return {.end = Outcome::End::died, .text = text + quote_output(output_)};
}

std::optional<int> Runner::stop_child() {
  const pid_t child = std::exchange(child_, 0);
  if (child == 0) return std::nullopt;
  kill(child, SIGKILL);  // one that is ending already keeps its own status
  constexpr double patience_seconds = 5;
  for (const Stopwatch clock; clock.seconds() < patience_seconds; usleep(1000)) {
    if (int status = 0; waitpid(child, &status, WNOHANG) == child) return status;
  }
  return std::nullopt;
}

}  // namespace fst::selftest
