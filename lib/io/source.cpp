#include "io/source.hpp"

#include <algorithm>

namespace fst {

void wanted_ranges(const Read& read, std::uint64_t smallest_gap, std::vector<Range>& ranges) {
  const Range within = read.range;
  ranges.clear();
  if (!read.wanted) return ranges.push_back(within);
  const auto add = [&](std::uint64_t begin, std::uint64_t end) {
    const Range range{std::max(begin, within.begin), std::min(end, within.end)};
    if (range.begin < range.end) ranges.push_back(range);
  };
  for (const Extent& rows : *read.wanted) {
    if (rows.contiguous() || rows.pitch - rows.row_bytes < smallest_gap) {
      add(rows.offset, rows.end());
      continue;
    }
    const std::uint64_t first =
        rows.offset + round_down(std::max(within.begin, rows.offset) - rows.offset, rows.pitch);
    for (std::uint64_t at = first; at < std::min(rows.end(), within.end); at += rows.pitch)
      add(at, at + rows.row_bytes);
  }
  std::ranges::sort(ranges, {}, &Range::begin);
  std::size_t kept = 0;
  for (const Range range : ranges) {
    if (kept > 0 && range.begin < ranges[kept - 1].end + smallest_gap) {
      ranges[kept - 1].end = std::max(ranges[kept - 1].end, range.end);
    } else {
      ranges[kept++] = range;
    }
  }
  ranges.resize(kept);
}

}  // namespace fst
