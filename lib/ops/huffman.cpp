#include "ops/huffman.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace fst {

// Package-merge (Larmore and Hirschberg, 1990). Each level lists, by weight, the symbols and the pairs of the
// level before. A symbol's length is the number of levels at which the 2n - 2 lightest items of the last one
// contain it.
CodeLengths best_code_lengths(const SymbolCounts& counts) {
  std::array<std::uint64_t, symbol_count> leaves{};  // the count above the symbol, which breaks ties
  unsigned used = 0;
  for (unsigned symbol = 0; symbol < symbol_count; ++symbol) {
    if (counts[symbol] != 0) leaves[used++] = std::uint64_t{counts[symbol]} << 8 | symbol;
  }
  CodeLengths lengths{};
  if (used < 2) {  // a complete code has two symbols at least
    lengths[leaves[0] & 255] = lengths[(leaves[0] & 255) ^ 1] = 1;
    return lengths;
  }
  std::sort(leaves.begin(), leaves.begin() + used);

  constexpr std::uint64_t none = std::numeric_limits<std::uint64_t>::max();
  std::array<std::array<std::uint16_t, 2 * symbol_count>, longest_code> leaves_among_first{};
  std::array<std::uint64_t, 2 * symbol_count> items{};
  std::array<std::uint64_t, symbol_count> pairs{};
  unsigned pair_count = 0;
  for (auto& level : leaves_among_first) {
    const unsigned item_count = used + pair_count;
    for (unsigned i = 0, leaf = 0; i < item_count; ++i) {
      const std::uint64_t next_leaf = leaf < used ? leaves[leaf] >> 8 : none;
      const std::uint64_t next_pair = i - leaf < pair_count ? pairs[i - leaf] : none;
      items[i] = std::min(next_leaf, next_pair);
      leaf += next_leaf <= next_pair ? 1 : 0;
      level[i + 1] = static_cast<std::uint16_t>(leaf);
    }
    pair_count = item_count / 2;
    for (unsigned i = 0; i < pair_count; ++i) pairs[i] = items[2 * i] + items[(2 * i) + 1];
  }

  unsigned taken = (2 * used) - 2;
  for (unsigned level = longest_code; level-- > 0;) {
    const unsigned taken_leaves = leaves_among_first[level][taken];
    for (unsigned i = 0; i < taken_leaves; ++i) ++lengths[leaves[i] & 255];
    taken = 2 * (taken - taken_leaves);
  }
  return lengths;
}

bool is_complete(const CodeLengths& lengths) {
  unsigned filled = 0;
  for (const unsigned length : lengths) {
    if (length > longest_code) return false;
    if (length != 0) filled += code_space >> length;
  }
  return filled == code_space;
}

CodeOrder::CodeOrder(const CodeLengths& lengths) {
  std::array<unsigned, longest_code + 1> next{};
  for (const unsigned length : lengths) {
    if (length != 0) ++next[length];
  }
  for (unsigned& place : next) count_ += std::exchange(place, count_);
  for (unsigned symbol = 0; symbol < symbol_count; ++symbol) {
    if (lengths[symbol] != 0) symbols_[next[lengths[symbol]]++] = static_cast<std::uint8_t>(symbol);
  }
}

}  // namespace fst
