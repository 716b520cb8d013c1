#include "sys/machine.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <optional>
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

std::vector<unsigned> allowed_cpus() {
  cpu_set_t allowed;
  std::vector<unsigned> cpus;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return cpus;
  for (unsigned cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  return cpus;
}

unsigned usable_cpus() {
  std::uint64_t cpus = allowed_cpus().size();
  if (cpus == 0) cpus = std::thread::hardware_concurrency();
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
  if (pci_address.empty()) return {};
  const std::string list = first_line("/sys/bus/pci/devices/" + lower(pci_address) + "/local_cpulist");
  const auto is_far = [&](unsigned cpu) {
    return std::ranges::none_of(split(list, ','), [&](std::string_view range) {
      const auto ends = split(range, '-');
      return cpu >= parse_unsigned(ends.front()).value_or(UINT64_MAX) &&
             cpu <= parse_unsigned(ends.back()).value_or(0);
    });
  };
  std::vector<unsigned> cpus = allowed_cpus();
  if (std::erase_if(cpus, is_far) == 0) cpus.clear();
  return cpus;
}

void run_on(const std::vector<unsigned>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const unsigned cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);  // only speed depends on it
}

}  // namespace fst
