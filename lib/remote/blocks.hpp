#pragma once

#include <cstdint>
#include <span>

#include "remote/remote_file.hpp"

namespace fst {

/// What one request fetches, and what processes share. A smaller one costs a server more for each byte, and a
/// larger one leaves fewer connections within the same memory.
constexpr std::uint64_t remote_block_bytes = 4 * MiB;

/// A connection has a socket and up to four descriptors inside libcurl, and a download has two more.
constexpr unsigned descriptors_a_request = 7;

inline std::uint64_t block_count(const RemoteFile& file) {
  return divide_up(file.size(), remote_block_bytes);
}

inline Range block_range(const RemoteFile& file, std::uint64_t block) {
  return {block * remote_block_bytes, std::min((block + 1) * remote_block_bytes, file.size())};
}

/// Calls visit(block, the part of the range that lies in it).
template <class Visit>
void for_each_block(Range range, const Visit& visit) {
  for (std::uint64_t at = range.begin, end = 0; at < range.end; at = end) {
    end = std::min(range.end, round_down(at, remote_block_bytes) + remote_block_bytes);
    visit(at / remote_block_bytes, Range{at, end});
  }
}

}  // namespace fst
