// What the process may use of the machine.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace fst {

/// The CPUs in the affinity mask, or fewer under a cgroup quota.
unsigned usable_cpus();

/// Host memory that can be had without swapping, within any cgroup limit.
std::uint64_t available_memory();

/// The allowed CPUs on the NUMA node of a PCI device. Empty if that is unknown, none, or all of them.
std::vector<unsigned> cpus_near(const std::string& pci_address);

/// Keeps the calling thread, and so the memory that it touches first, on these CPUs. Does nothing if empty.
void run_on(const std::vector<unsigned>& cpus);

/// This process's place in a job of torchrun, mpirun or srun.
struct Launcher {
  std::string name;
  unsigned rank = 0;
  unsigned world_size = 1;
  unsigned local_rank = 0;
};

std::optional<Launcher> find_launcher();

}  // namespace fst
