// The processes that measure together: this one alone, those that it forked, or those of an MPI job.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "bench/transport.hpp"
#include "fst/error.hpp"

namespace fst::bench {

/// An error that every process of the group throws at the same point, so that none is left waiting.
class GroupError : public Error {
 public:
  using Error::Error;
};

class ProcessGroup {
 public:
  /// With a null transport, this process alone. `poll` is called often during any wait, and may throw.
  ProcessGroup(Transport* transport, std::function<void()> poll);

  /// Joins the job of mpirun or srun, if that started several processes; else null.
  static Transport* find_transport();

  [[nodiscard]] unsigned rank() const { return transport_ != nullptr ? transport_->rank() : 0; }
  [[nodiscard]] unsigned size() const { return transport_ != nullptr ? transport_->size() : 1; }
  [[nodiscard]] const std::vector<std::string>& hosts() const { return hosts_; }  ///< by rank
  [[nodiscard]] const std::function<void()>& poll() const { return poll_; }

  /// The ranks on this host, among the first `processes`.
  [[nodiscard]] std::vector<unsigned> neighbours(unsigned processes) const;

  /// The rank that does what is done once a host.
  [[nodiscard]] unsigned host_leader() const { return neighbours(size()).front(); }

  /// The first `processes` ranks do `work` while the others wait, and all get its results, by rank. If any
  /// throws Error, all throw it as a GroupError that names the rank.
  std::vector<std::string> gather(unsigned processes, const std::function<std::string()>& work) const;

  /// gather, for work without a result.
  void together(unsigned processes, const std::function<void()>& work) const;

  /// Lets every process go on at nearly the same moment.
  void barrier() const;

 private:
  Transport* transport_;
  std::function<void()> poll_;
  std::vector<std::string> hosts_;
};

}  // namespace fst::bench
