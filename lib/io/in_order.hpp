// Reading a file on a streaming mount (io/mount.hpp): one read at a time, from front to back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <future>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "sys/numbers.hpp"

namespace fst {

class OpenFile;

/// Has the threads that read one file take turns, so that they still sum and convert side by side.
class InOrder {
 public:
  /// The mount downloads about this much ahead anyway, so a shorter gap costs nothing to read, and skipping
  /// it could start another download.
  static constexpr std::uint64_t longest_gap_read = 16 * MiB;

  /// Processes that share a file each have a descriptor, and so a download, of their own. They take turns
  /// by blocks that are large beside what a download wastes when it is left.
  static constexpr std::uint64_t shared_block_bytes = 128 * MiB;

  explicit InOrder(const OpenFile& file) : file_(file) {}

  /// Reads through the page cache, after those who came before. Throws Error (system). Heeds check_cancelled.
  void read(Range range, std::byte* into, bool shared);

 private:
  /// Waits for the turn, which lasts as long as the result.
  std::promise<void> take_turn();

  void read_in_requests(std::uint64_t offset, std::span<std::byte> into);
  void read_into_cache(Range range);
  void share_block(std::uint64_t begin);

  const OpenFile& file_;
  std::mutex mutex_;
  std::future<void> last_turn_;

  // For the thread whose turn it is.
  std::uint64_t request_bytes_ = 0;            ///< 0 until the first read
  std::optional<std::uint64_t> end_;           ///< of what has been read since the last jump
  std::optional<std::uint64_t> shared_begin_;  ///< of the last block that was shared
  std::vector<std::byte> discarded_;           ///< for bytes that are only wanted in the cache
};

}  // namespace fst
