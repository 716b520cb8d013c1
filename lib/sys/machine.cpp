#include "sys/machine.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <thread>

#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

std::string first_line(const std::filesystem::path& path) {
  std::ifstream in(path);
  std::string line;
  std::getline(in, line);
  return line;
}

/// The number after `key` in a file of "key number" lines.
std::optional<std::uint64_t> keyed_number(const std::filesystem::path& path, std::string_view key) {
  std::ifstream in(path);
  for (std::string word; in >> word;) {
    if (word == key && in >> word) return parse_unsigned(word);
  }
  return std::nullopt;
}

/// The folders of this process's cgroup and its ancestors, in version 2 and in version 1's `controller`.
std::vector<std::filesystem::path> cgroup_folders(std::string_view controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream in("/proc/self/cgroup");
  for (std::string line; std::getline(in, line);) {
    const auto fields = split(line, ':');
    if (fields.size() < 3) continue;
    const auto controllers = split(fields[1], ',');
    if (!fields[1].empty() && std::ranges::count(controllers, controller) == 0) continue;
    folders.push_back(std::filesystem::path("/sys/fs/cgroup") / fields[1]);
    for (const auto& step : std::filesystem::path(fields[2]).relative_path()) {
      folders.push_back(folders.back() / step);
    }
  }
  return folders;
}

}  // namespace

unsigned usable_cpus() {
  cpu_set_t allowed;
  std::uint64_t cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                           ? CPU_COUNT(&allowed)
                           : std::thread::hardware_concurrency();
  for (const auto& folder : cgroup_folders("cpu")) {
    std::string limit = first_line(folder / "cpu.max");
    if (limit.empty())
      limit = first_line(folder / "cpu.cfs_quota_us") + " " + first_line(folder / "cpu.cfs_period_us");
    const auto fields = split(limit, ' ');
    const auto quota = parse_unsigned(fields.front());
    const auto period = parse_unsigned(fields.back());
    if (quota && period && *period > 0) cpus = std::min(cpus, divide_up(*quota, *period));
  }
  return static_cast<unsigned>(std::max<std::uint64_t>(cpus, 1));
}

std::uint64_t available_memory() {
  std::uint64_t bytes = keyed_number("/proc/meminfo", "MemAvailable:").value_or(UINT64_MAX / KiB) * KiB;
  constexpr std::array<std::array<const char*, 2>, 2> limit_and_use = {
      {{"memory.max", "anon"}, {"memory.limit_in_bytes", "total_rss"}}};
  for (const auto& folder : cgroup_folders("memory")) {
    for (const auto& [limit_file, use_key] : limit_and_use) {
      const auto limit = parse_unsigned(first_line(folder / limit_file));
      if (!limit) continue;
      // The page cache gives way, so only anonymous memory counts as used.
      bytes = std::min(bytes,
                       *limit - std::min(*limit, keyed_number(folder / "memory.stat", use_key).value_or(0)));
    }
  }
  return bytes;
}

std::vector<unsigned> cpus_near(const std::string& pci_address) {
  cpu_set_t allowed;
  if (pci_address.empty() || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  const std::string list = first_line("/sys/bus/pci/devices/" + lower(pci_address) + "/local_cpulist");
  std::vector<unsigned> cpus;
  for (const std::string_view range : split(list, ',')) {
    const auto ends = split(range, '-');
    const std::uint64_t last =
        std::min<std::uint64_t>(parse_unsigned(ends.back()).value_or(0), CPU_SETSIZE - 1);
    for (std::uint64_t cpu = parse_unsigned(ends.front()).value_or(1); cpu <= last; ++cpu) {
      if (CPU_ISSET(cpu, &allowed)) cpus.push_back(static_cast<unsigned>(cpu));
    }
  }
  if (std::ssize(cpus) == CPU_COUNT(&allowed)) cpus.clear();
  return cpus;
}

void run_on(const std::vector<unsigned>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const unsigned cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);  // only speed depends on it
}

std::optional<Launcher> find_launcher() {
  struct Variables {
    const char *launcher, *rank, *world_size, *local_rank;
  };
  // Innermost first: torchrun is often started by srun. A batch script has SLURM_PROCID too, but no step.
  constexpr std::array<Variables, 3> known = {{
      {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"},
      {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
      {"srun", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"},
  }};
  const auto number = [](const char* name) { return parse_unsigned(trim(environment(name).value_or(""))); };
  constexpr std::uint64_t first_special_step = 0xfffffff0;  // Slurm's batch and interactive pseudo-steps
  const bool in_step =
      number("SLURM_STEP_ID").value_or(number("SLURM_STEPID").value_or(UINT64_MAX)) < first_special_step;
  for (const Variables& names : known) {
    const auto rank = number(names.rank);
    const auto size = number(names.world_size);
    if (!rank || !size || *rank >= *size || (&names == &known.back() && !in_step)) continue;
    return Launcher{names.launcher, static_cast<unsigned>(*rank), static_cast<unsigned>(*size),
                    static_cast<unsigned>(number(names.local_rank).value_or(0))};
  }
  return std::nullopt;
}

}  // namespace fst
