// Running checks where a crash or a hang of the GPU runtime can't take the report with it.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "sys/file.hpp"

namespace fst::selftest {

struct Check {
  std::string name;
  std::function<std::string()> run;  ///< gives what it found, if that is worth telling, or throws
  bool optional = false;             ///< it tries something that a machine may lack
};

struct Outcome {
  enum class End : std::uint8_t {
    held,
    threw,
    died,     ///< its process crashed or hung
    not_run,  ///< too many before it hung
  };
  End end = End::held;
  Failure failure = Failure::system;  ///< of what it threw
  std::string text;

  [[nodiscard]] bool threw(Failure kind) const { return end == End::threw && failure == kind; }
};

/// Runs checks in order in a child process, which starts at once and works ahead. A check that doesn't hold
/// may leave the runtime in any state, so those after it get a new process.
///
/// A GPU runtime doesn't survive a fork, so this process must never have started one, and must have one
/// thread.
class Runner {
 public:
  /// Without a timeout, each check runs in this process when its outcome is asked for. `poll` may throw.
  Runner(std::vector<Check> checks, std::optional<double> timeout_seconds, std::function<void()> poll);
  Runner(const Runner&) = delete;
  ~Runner() { stop_child(); }

  [[nodiscard]] bool done() const { return next_ == checks_.size(); }
  [[nodiscard]] const Check& upcoming() const { return checks_.at(next_); }

  /// Waits for the outcome of upcoming(), and moves on.
  Outcome next();

 private:
  void start_child();
  [[noreturn]] void work_as_child(const File& pipe) const;
  Outcome await_child();

  /// Gives its wait status, unless even SIGKILL doesn't end it, as happens inside a driver that hangs.
  std::optional<int> stop_child();

  std::vector<Check> checks_;
  std::optional<double> timeout_seconds_;
  std::function<void()> poll_;
  std::size_t next_ = 0;
  unsigned hangs_ = 0;
  pid_t child_ = 0;
  File outcomes_;
  File output_;  ///< what the child has printed during its latest check
};

}  // namespace fst::selftest
