// The lanes are decoded first, a few at a time and several symbols to a look-up. The symbols are then joined
// with their rests in the order of the values, so that the output is written from front to back.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>

#include "ops/frame_layout.hpp"
#include "ops/huffman.hpp"
#include "ops/packing.hpp"
#include "ops/unaligned.hpp"
#include "ops/vectorized.hpp"
#include "sys/assert.hpp"

namespace fst {
namespace {

constexpr unsigned symbols_per_look_up = 3;
constexpr unsigned look_ups_per_load = 4;

/// Each look-up waits for the one before it in its lane, so several lanes take turns.
constexpr unsigned lanes_at_once = 4;

constexpr unsigned most_lane_symbols = frame_bytes / 2 / lane_count;
constexpr unsigned most_lane_bytes = most_lane_symbols * longest_code / 8;

// Lanes that take turns all go on until the last has its symbols, so the others run past their ends. There
// are no more look-ups than a lane has symbols, which bounds how far from its start a lane reads and writes.
constexpr unsigned lane_reach_bytes = most_lane_bytes + 8;
constexpr unsigned lane_reach_symbols = (most_lane_symbols * symbols_per_look_up) + 1;

/// For each string of `longest_code` bits, the first few codes that lie wholly in it.
class LookUpTable {
 public:
  /// The code must be complete. Strings of `width` bits have the entries from 2^width on. Each pass lets them
  /// hold one symbol more, by putting a code before what the last pass made of a narrower string.
  explicit LookUpTable(const CodeLengths& lengths) {  // NOLINT(*-member-init)
    const CodeOrder order(lengths);
    const int shortest = lengths[*order.begin()];
    int widest = int{longest_code} - (int{symbols_per_look_up} * shortest);
    if (widest >= 0) clear(1, 2U << widest);
    while ((widest += shortest) < int{longest_code}) {
      for (int width = widest; width >= 0; --width) extend(width, order, lengths);
    }
    extend(longest_code, order, lengths);
  }

  /// Takes codes from the top of `bits`, and writes four bytes however many symbols they are.
  void decode(std::uint64_t& bits, std::uint8_t*& out) const {
    const std::uint32_t entry = (entries_ + code_space)[bits >> (64 - longest_code)];
    bits <<= entry & 63;
    store_unaligned(out, std::rotr(entry, symbols_at));
    out += entry >> count_at;
  }

 private:
  void extend(unsigned width, const CodeOrder& order, const CodeLengths& lengths) {
    std::size_t next = std::size_t{1} << width;
    for (const std::uint8_t symbol : order) {
      const std::uint8_t length = lengths[symbol];
      if (length > width) break;
      const std::size_t tails = std::size_t{1} << (width - length);
      const std::uint32_t first = 1U << count_at | symbol << symbols_at | length;
      for (std::size_t i = 0; i < tails; ++i) {
        const std::uint32_t tail = entries_[tails + i];
        entries_[next + i] = (tail & ~symbols_mask) + ((tail & symbols_mask) << 8 & symbols_mask) + first;
      }
      next += tails;
    }
    clear(next, 2U << width);
  }

  void clear(std::size_t begin, std::size_t end) { std::fill(entries_ + begin, entries_ + end, 0); }

  // An entry holds, from the lowest bit up, the number of bits that its codes take, their symbols, and their
  // count.
  static constexpr int symbols_at = 6;
  static constexpr int count_at = symbols_at + (8 * symbols_per_look_up);
  static constexpr std::uint32_t symbols_mask = (1U << count_at) - (1U << symbols_at);

  alignas(64) std::uint32_t entries_[2 * code_space];
};

/// The symbols of all lanes. Those that take turns lie far apart, so that what one writes past its end falls
/// only on lanes that are still to come.
class LaneSymbols {
 public:
  std::uint8_t* of(std::size_t turn, unsigned k) { return banks_[k] + (turn * pitch); }
  std::uint8_t* of(unsigned lane) { return of(lane / lanes_at_once, lane % lanes_at_once); }

 private:
  static constexpr unsigned pitch = most_lane_symbols + 64;  // spreads a row over the sets of the cache

  alignas(64) std::uint8_t banks_[lanes_at_once][(lane_count / lanes_at_once * pitch) + lane_reach_symbols];
};

/// One lane's progress.
struct LaneCursor {
  std::size_t start = 0;  ///< in bits, like `position`
  std::size_t position = 0;
  std::uint8_t* out = nullptr;
  const std::uint8_t* out_end = nullptr;

  /// By the symbols that the lane should have, without those that were decoded past its end.
  [[nodiscard]] unsigned bits_taken(const CodeLengths& lengths) const {
    unsigned taken = position - start;
    for (const std::uint8_t* extra = out_end; extra < out; ++extra) taken -= lengths[*extra];
    return taken;
  }
};

/// Decodes until every lane has reached its end. This loop needs nearly all of x86-64's registers, so it is
/// kept out of its caller, and leaves the positions in memory.
FST_VECTORIZED __attribute__((noinline)) void decode_together(const LookUpTable& table,
                                                              const std::uint8_t* in,
                                                              std::array<LaneCursor, lanes_at_once>& lanes) {
  std::array<std::uint8_t*, lanes_at_once> out{};
  for (unsigned k = 0; k < lanes_at_once; ++k) out[k] = lanes[k].out;
  const auto is_unfinished = [&] {
    std::ptrdiff_t behind = 0;
    for (unsigned k = 0; k < lanes_at_once; ++k) behind |= out[k] - lanes[k].out_end;
    return behind < 0;
  };
  do {
    // The lowest bit is set as a marker, which shows afterwards how far the word has been shifted.
    std::array<std::uint64_t, lanes_at_once> bits{};
    for (unsigned k = 0; k < lanes_at_once; ++k) {
      const std::size_t position = lanes[k].position;
      bits[k] = __builtin_bswap64(load_unaligned<std::uint64_t>(in + (position / 8))) << (position % 8) | 1;
    }
#pragma GCC unroll 4
    for (unsigned i = 0; i < look_ups_per_load; ++i) {
      for (unsigned k = 0; k < lanes_at_once; ++k) table.decode(bits[k], out[k]);
    }
    for (unsigned k = 0; k < lanes_at_once; ++k) lanes[k].position += __builtin_ctzll(bits[k]);
  } while (is_unfinished());
  for (unsigned k = 0; k < lanes_at_once; ++k) lanes[k].out = out[k];
}

/// `head` has been checked against the size of `lanes`.
bool decode_lanes(const FrameHead& head, const CodeLengths& lengths, std::span<const std::uint8_t> lanes,
                  unsigned bytes, unsigned group_values, LaneSymbols& symbols) {
  const LookUpTable table(lengths);
  std::array<std::uint8_t, lanes_at_once * lane_reach_bytes> padded{};
  for (unsigned first = 0; first < lane_count; first += lanes_at_once) {
    const unsigned start = head.lane_start(first);
    const std::uint8_t* in = lanes.data() + start;
    if (head.lane_start(first + lanes_at_once - 1) + lane_reach_bytes > lanes.size()) {
      std::memcpy(padded.data(), in, head.lane_ends[first + lanes_at_once - 1] - start);
      in = padded.data();
    }
    std::array<LaneCursor, lanes_at_once> cursors;
    for (unsigned k = 0; k < lanes_at_once; ++k) {
      const std::size_t position = 8 * (head.lane_start(first + k) - start);
      std::uint8_t* out = symbols.of(first + k);
      cursors[k] = {position, position, out, out + (groups_in_lane(first + k, bytes) * group_values)};
    }
    decode_together(table, in, cursors);
    for (unsigned k = 0; k < lanes_at_once; ++k) {
      const unsigned lane_start = head.lane_start(first + k);
      if (!fills_lane(cursors[k].bits_taken(lengths), lanes.data() + lane_start,
                      head.lane_ends[first + k] - lane_start))
        return false;
    }
  }
  return true;
}

using GroupBytes = std::uint8_t __attribute__((vector_size(group_bytes)));
using GroupWords = std::uint32_t __attribute__((vector_size(group_bytes)));
using GroupHalves = std::uint64_t __attribute__((vector_size(group_bytes)));

/// The first eight bytes, with a zero after each.
GroupBytes widen_bytes(GroupBytes bytes) {
  return __builtin_shufflevector(bytes, GroupBytes{}, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

template <class Number>
GroupBytes load_widened(const std::uint8_t* bytes) {
  return widen_bytes(std::bit_cast<GroupBytes>(GroupHalves{load_unaligned<Number>(bytes), 0}));
}

template <Packing Method>
GroupWords join_group(const std::uint8_t* symbols, const std::uint8_t* rests) {
  const auto join = [](GroupBytes wide_symbols, GroupBytes wide_rests) {
    return Split<Method>::join(std::bit_cast<GroupWords>(wide_symbols),
                               std::bit_cast<GroupWords>(wide_rests));
  };
  if constexpr (Method == Packing::float32) {
    // Four bytes too many, which the lanes behind the last rest always have.
    const auto in = load_unaligned<GroupBytes>(rests);
    return join(widen_bytes(load_widened<std::uint32_t>(symbols)),
                __builtin_shufflevector(in, in, 0, 1, 2, 3, 3, 4, 5, 6, 6, 7, 8, 9, 9, 10, 11, 12));
  } else {
    return join(load_widened<std::uint64_t>(symbols), load_widened<std::uint64_t>(rests));
  }
}

template <Packing Method>
void join_frame(LaneSymbols& symbols, const std::uint8_t* rests, std::span<std::byte> into) {
  constexpr std::size_t group_values = Split<Method>::group_values;
  const auto join = [&](const std::uint8_t* from, std::size_t group) {
    store_unaligned(into.data() + (group * group_bytes),
                    join_group<Method>(from, rests + (group * group_values * Split<Method>::rest_bytes)));
  };
  const std::size_t groups = into.size() / group_bytes;
  for (std::size_t first = 0; first < groups; first += lane_count) {
    const std::size_t row_offset = first / lane_count * group_values;
    const std::size_t lanes = std::min<std::size_t>(groups - first, lane_count);
    std::size_t lane = 0;
    for (std::size_t turn = 0; turn < lanes / lanes_at_once; ++turn) {
      for (unsigned k = 0; k < lanes_at_once; ++k, ++lane)
        join(symbols.of(turn, k) + row_offset, first + lane);
    }
    for (; lane < lanes; ++lane) join(symbols.of(lane) + row_offset, first + lane);
  }
}

template <Packing Method>
bool unpack_with(std::span<const std::uint8_t> packed, std::span<std::byte> into) {
  const unsigned lanes_offset = Split<Method>::lanes_offset(into.size());
  if (packed.size() <= lanes_offset || packed.size() >= into.size()) return false;
  // A copy, because a mapped file can change after it has been checked.
  const auto head = load_unaligned<FrameHead>(packed.data());

  const unsigned lanes_end = lanes_offset + head.lane_ends[lane_count - 1];
  if (!ends_in_last_group(lanes_end, packed.size())) return false;
  if (std::ranges::any_of(packed.subspan(lanes_end), std::identity{})) return false;
  for (unsigned lane = 0; lane < lane_count; ++lane) {
    // One that ends before it starts wraps around.
    if (head.lane_ends[lane] - head.lane_start(lane) > most_lane_bytes) return false;
  }
  CodeLengths lengths{};
  for (unsigned symbol = 0; symbol < symbol_count; ++symbol) lengths[symbol] = head.length_of(symbol);
  if (!is_complete(lengths)) return false;

  LaneSymbols symbols;  // NOLINT(*-member-init)
  if (!decode_lanes(head, lengths, packed.subspan(lanes_offset), into.size(), Split<Method>::group_values,
                    symbols))
    return false;
  join_frame<Method>(symbols, packed.data() + sizeof head, into);
  return true;
}

FST_VECTORIZED bool unpack_coded(Packing packing, std::span<const std::uint8_t> packed,
                                 std::span<std::byte> into) {
  switch (packing) {
    case Packing::float8: return unpack_with<Packing::float8>(packed, into);
    case Packing::float16: return unpack_with<Packing::float16>(packed, into);
    case Packing::float32: return unpack_with<Packing::float32>(packed, into);
    default: return false;
  }
}

}  // namespace

bool unpack_frame(Packing packing, std::span<const std::byte> packed, std::span<std::byte> into) {
  FST_ASSERT(into.size() % group_bytes == 0 && into.size() <= frame_bytes);
  if (packed.size() % group_bytes != 0) return false;
  if (packing != Packing::plain)
    return unpack_coded(packing, {reinterpret_cast<const std::uint8_t*>(packed.data()), packed.size()}, into);
  if (packed.size() != into.size()) return false;
  std::ranges::copy(packed, into.begin());
  return true;
}

}  // namespace fst
