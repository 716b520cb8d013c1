// What the process may use of the machine.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fst {

/// The numbers of the CPUs in the affinity mask. Empty if that can't be had.
std::vector<unsigned> allowed_cpus();

/// The CPUs in the affinity mask, or fewer under a cgroup quota.
unsigned usable_cpus();

/// Host memory that can be had without swapping, within any cgroup limit.
std::uint64_t available_memory();

/// The allowed CPUs on the NUMA node of a PCI device. Empty if that is unknown, none, or all of them.
std::vector<unsigned> cpus_near(const std::string& pci_address);

/// Keeps the calling thread, and so the memory that it touches first, on these CPUs. Does nothing if empty.
void run_on(const std::vector<unsigned>& cpus);

}  // namespace fst
