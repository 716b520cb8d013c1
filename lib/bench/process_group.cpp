#include "bench/process_group.hpp"

#include <sys/utsname.h>

#include <algorithm>

#include "devices/plugin.hpp"
#include "sys/fail.hpp"
#include "sys/launcher.hpp"
#include "sys/text.hpp"

namespace fst::bench {

ProcessGroup::ProcessGroup(Transport* transport, std::function<void()> poll)
    : transport_(transport), poll_(std::move(poll)) {
  utsname names{};
  uname(&names);
  hosts_ = gather(size(), [&] { return printable(names.nodename); });
}

Transport* ProcessGroup::find_transport() {
  const auto launcher = find_launcher();
  if (!launcher || launcher->world_size == 1 || launcher->name == "torchrun") return nullptr;
  Transport* transport = nullptr;
  try {
    const auto join = open_plugin("libfst_mpi.so").function<decltype(fst_transport)>("fst_transport");
    transport = join(transport_abi_version);
    if (transport == nullptr) fail(Failure::unavailable, "libfst_mpi.so belongs to another version of fst");
  } catch (const Error& error) {
    fail(Failure::unavailable,
         "{} started {} processes, which need MPI to work together: {}. Without a launcher, fst-bench loads "
         "every rank in one process, or with --processes in one each.",
         launcher->name, launcher->world_size, error.what());
  }
  if (transport->size() != launcher->world_size) {
    fail(Failure::unavailable,
         "{} started {} processes, but MPI joined {}. Use the mpirun of the MPI that fst was built with, or "
         "srun --mpi=pmix.",
         launcher->name, launcher->world_size, transport->size());
  }
  return transport;
}

std::vector<unsigned> ProcessGroup::neighbours(unsigned processes) const {
  std::vector<unsigned> ranks;
  for (unsigned other = 0; other < processes; ++other) {
    if (hosts_[other] == hosts_[rank()]) ranks.push_back(other);
  }
  return ranks;
}

std::vector<std::string> ProcessGroup::gather(unsigned processes,
                                              const std::function<std::string()>& work) const {
  std::string mine(1, '\0');  // an exit code, then the result or the error
  try {
    if (rank() < processes) mine += work();
  } catch (const Error& error) {
    mine = static_cast<char>(error.exit_code()) + std::string(error.what());
  }
  std::vector<std::string> all = transport_ != nullptr ? transport_->gather(mine, poll_) : std::vector{mine};
  all.resize(processes);

  // "Unavailable" may be taken as a reason to go on, so any other failure comes first.
  const auto gravity = [](const std::string& message) {
    return message[0] == 0 ? 0 : (static_cast<Failure>(message[0]) == Failure::unavailable ? 1 : 2);
  };
  const auto worst = std::ranges::max_element(all, {}, gravity);
  if (gravity(*worst) > 0) {
    const auto culprit = worst - all.begin();
    const bool everywhere = std::ranges::count(all, *worst) == processes;
    const std::string where = everywhere ? "" : fmt::format("rank {} on {}: ", culprit, hosts_[culprit]);
    throw GroupError(static_cast<Failure>(worst->front()), where + worst->substr(1));
  }
  for (std::string& message : all) message.erase(0, 1);
  return all;
}

void ProcessGroup::together(unsigned processes, const std::function<void()>& work) const {
  gather(processes, [&] {
    work();
    return std::string();
  });
}

void ProcessGroup::barrier() const {
  together(size(), [] {});
}

}  // namespace fst::bench
