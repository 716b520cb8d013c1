// How the processes of a benchmark talk. MPI's way stays behind a plug-in, so that nothing else depends on
// it.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace fst::bench {

class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual unsigned rank() const = 0;
  [[nodiscard]] virtual unsigned size() const = 0;

  /// Every process's message, by rank. Calls `poll` while it waits; if that throws, only abort may follow.
  virtual std::vector<std::string> gather(std::string message, const std::function<void()>& poll) = 0;

  /// Waits for the others to finish too.
  virtual void finish() = 0;

  /// Ends every process of the job.
  virtual void abort(int exit_code) = 0;
};

constexpr int transport_abi_version = 1;

}  // namespace fst::bench

/// The plug-in's one symbol, which joins the job. Null if the plug-in was built for another version.
extern "C" __attribute__((visibility("default"))) fst::bench::Transport* fst_transport(int abi_version);
