// How a load keeps within `ulimit -n`.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fst {

/// The descriptors that a load's reading may take, and what it takes them for.
struct DescriptorBudget {
  static constexpr unsigned most_files_kept = 16;

  std::uint64_t spare = UINT32_MAX;
  std::uint64_t files = 0;
  bool rings = false;   ///< each thread has an io_uring
  bool direct = false;  ///< each open file has a second descriptor, for O_DIRECT

  /// How many files stay open while nobody reads them.
  [[nodiscard]] unsigned files_kept() const {
    return std::clamp<std::uint64_t>(spare / 16, 1, most_files_kept);
  }

  /// At worst each read in flight is of another file, and a thread also holds the last that it mapped.
  [[nodiscard]] bool allows(std::uint64_t threads, std::uint64_t depth) const {
    const std::uint64_t open = std::min(files, files_kept() + (threads * (rings ? depth + 2 : 2)));
    return (rings ? threads : 0) + (open * (direct ? 2 : 1)) <= spare;
  }

  /// As many as are allowed of the `wanted`, but at least one. A thread may hold a file that it saves, too.
  [[nodiscard]] unsigned threads_within(unsigned wanted, unsigned depth) const {
    while (wanted > 1 && (wanted > spare / 2 || !allows(wanted, depth))) --wanted;
    return wanted;
  }

  [[nodiscard]] unsigned depth_within(unsigned wanted, unsigned threads) const {
    while (wanted > 1 && !allows(threads, wanted)) --wanted;
    return wanted;
  }
};

}  // namespace fst
