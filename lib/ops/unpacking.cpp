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

constexpr unsigned symbols_per_look_up = 4;
constexpr unsigned look_ups_per_load = 4;

/// Each look-up waits for the one before it in its lane, so several lanes take turns.
constexpr unsigned lanes_at_once = 4;

constexpr unsigned most_lane_symbols = frame_bytes / 2 / lane_count;
constexpr unsigned most_lane_bytes = most_lane_symbols * longest_code / 8;

// Lanes that take turns all go on until the last has its symbols, so the others run past their ends. There
// are no more look-ups than a lane has symbols, which bounds how far from its start a lane reads and writes.
constexpr unsigned lane_reach_bytes = most_lane_bytes + 8;
constexpr unsigned lane_reach_symbols = most_lane_symbols * symbols_per_look_up;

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
    const std::size_t entry = code_space + (bits >> (64 - longest_code));
    store_unaligned(out, symbols_[entry]);
    bits <<= bits_[entry] & 63;
    out += counts_[entry];
  }

 private:
  void extend(unsigned width, const CodeOrder& order, const CodeLengths& lengths) {
    std::size_t next = std::size_t{1} << width;
    for (const std::uint8_t symbol : order) {
      const std::uint8_t length = lengths[symbol];
      if (length > width) break;
      const std::size_t tails = std::size_t{1} << (width - length);
#pragma omp simd
      for (std::size_t i = 0; i < tails; ++i) {
        symbols_[next + i] = symbols_[tails + i] << 8 | symbol;
        bits_[next + i] = bits_[tails + i] + length;
        counts_[next + i] = counts_[tails + i] + 1;
      }
      next += tails;
    }
    clear(next, 2U << width);
  }

  void clear(std::size_t begin, std::size_t end) {
    std::fill(symbols_ + begin, symbols_ + end, 0);
    std::fill(bits_ + begin, bits_ + end, 0);
    std::fill(counts_ + begin, counts_ + end, 0);
  }

  alignas(64) std::uint32_t symbols_[2 * code_space];
  std::uint8_t bits_[2 * code_space];
  std::uint8_t counts_[2 * code_space];
};

/// The symbols of all lanes. Those that take turns lie far apart, so that what one writes past its end falls
/// only on lanes that are still to come.
class LaneSymbols {
 public:
  std::uint8_t* of(unsigned lane) { return banks_[lane % lanes_at_once] + (lane / lanes_at_once * pitch); }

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
};

/// Gives the number of bits that each lane's symbols took.
std::array<unsigned, lanes_at_once> decode_together(const LookUpTable& table, const CodeLengths& lengths,
                                                    const std::uint8_t* in,
                                                    std::array<LaneCursor, lanes_at_once> lanes) {
  const auto is_unfinished = [&] {
    bool any = false;
    for (const LaneCursor& lane : lanes) any |= lane.out < lane.out_end;
    return any;
  };
  while (is_unfinished()) {
    // The lowest bit is set as a marker, which shows afterwards how far the word has been shifted.
    std::array<std::uint64_t, lanes_at_once> bits{};
    for (unsigned k = 0; k < lanes_at_once; ++k) {
      const std::size_t position = lanes[k].position;
      bits[k] = __builtin_bswap64(load_unaligned<std::uint64_t>(in + (position / 8))) << (position % 8) | 1;
    }
#pragma GCC unroll 4
    for (unsigned i = 0; i < look_ups_per_load; ++i) {
      for (unsigned k = 0; k < lanes_at_once; ++k) table.decode(bits[k], lanes[k].out);
    }
    for (unsigned k = 0; k < lanes_at_once; ++k) lanes[k].position += __builtin_ctzll(bits[k]);
  }
  std::array<unsigned, lanes_at_once> taken{};
#pragma GCC unroll 4
  for (unsigned k = 0; k < lanes_at_once; ++k) {
    taken[k] = lanes[k].position - lanes[k].start;
    for (const std::uint8_t* extra = lanes[k].out_end; extra < lanes[k].out; ++extra)
      taken[k] -= lengths[*extra];
  }
  return taken;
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
    const auto taken = decode_together(table, lengths, in, cursors);
    for (unsigned k = 0; k < lanes_at_once; ++k) {
      const unsigned lane_start = head.lane_start(first + k);
      if (!fills_lane(taken[k], lanes.data() + lane_start, head.lane_ends[first + k] - lane_start))
        return false;
    }
  }
  return true;
}

template <Packing Method>
void join_values(const std::uint8_t* __restrict symbols, const std::uint8_t* __restrict rests,
                 std::size_t values, std::byte* __restrict into) {
  using Value = Split<Method>::Value;
  for (std::size_t i = 0; i < values; ++i) {
    Value rest = 0;
    for (unsigned byte = 0; byte < Split<Method>::rest_bytes; ++byte)
      rest |= rests[(i * Split<Method>::rest_bytes) + byte] << (8 * byte);
    store_unaligned(into + (i * sizeof(Value)), Split<Method>::template join<Value>(symbols[i], rest));
  }
}

template <Packing Method>
void join_frame(LaneSymbols& symbols, const std::uint8_t* rests, std::span<std::byte> into) {
  constexpr unsigned group_values = Split<Method>::group_values;
  alignas(64) std::array<std::uint8_t, lane_count * group_values> in_order;  // NOLINT(*-member-init)
  for (unsigned row = 0; !into.empty(); ++row) {
    for (unsigned first = 0; first < lane_count; first += lanes_at_once) {
      for (unsigned lane = first; lane < first + lanes_at_once; ++lane)
        std::memcpy(&in_order[lane * group_values], symbols.of(lane) + (row * group_values), group_values);
    }
    const std::size_t bytes = std::min<std::size_t>(into.size(), frame_row_bytes);
    const std::size_t values = bytes / group_bytes * group_values;
    join_values<Method>(in_order.data(), rests, values, into.data());
    rests += values * Split<Method>::rest_bytes;
    into = into.subspan(bytes);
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
