#include "ops/packing.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "ops/frame_layout.hpp"
#include "ops/huffman.hpp"
#include "ops/unaligned.hpp"
#include "ops/vectorized.hpp"
#include "sys/assert.hpp"
#include "sys/numbers.hpp"

namespace fst {
namespace {

/// A frame that saves less than a fiftieth isn't worth the time that it takes to unpack.
bool is_worth_packing(std::uint64_t packed_bytes, std::uint64_t bytes) {
  return round_up(packed_bytes, group_bytes) <= bytes - divide_up(bytes, 50);
}

/// In 256ths, to within a hundredth. Integers give the same choice of method on every machine.
std::uint64_t rough_log2(std::uint32_t number) {
  const unsigned whole = std::bit_width(number) - 1;
  const unsigned fraction = (number << 8 >> whole) & 255;
  return (whole * 256) + fraction + (fraction * (256 - fraction) * 89 >> 16);
}

/// From the entropy of about 128 groups, spread over the frame.
template <Packing Method>
std::uint64_t estimate_packed_bytes(std::span<const std::byte> data) {
  using Value = Split<Method>::Value;
  // An odd step doesn't keep to the same few columns of a matrix.
  const std::size_t step = ((data.size() / group_bytes / 128) | 1) * group_bytes;
  SymbolCounts counts{};
  std::uint32_t sampled = 0;
  for (std::size_t group = 0; group < data.size(); group += step, sampled += Split<Method>::group_values) {
    for (unsigned at = 0; at < group_bytes; at += sizeof(Value))
      ++counts[Split<Method>::symbol(load_unaligned<Value>(data.data() + group + at))];
  }
  std::uint64_t cost = 0;
  for (const std::uint32_t count : counts) {
    if (count != 0) cost += count * std::max<std::uint64_t>(rough_log2(sampled) - rough_log2(count), 256);
  }
  return Split<Method>::lanes_offset(data.size()) +
         (cost * (data.size() / sizeof(Value)) / sampled / 256 / 8);
}

/// A frame's symbols, by row. The gap keeps one lane's groups from meeting in a few sets of the cache.
template <Packing Method>
using SymbolRows =
    std::array<std::array<std::uint8_t, (lane_count * Split<Method>::group_values) + 64>, frame_rows>;

template <Packing Method>
void split_values(const std::byte* __restrict data, std::size_t values, std::uint8_t* __restrict symbols,
                  std::uint8_t* __restrict rests) {
  using Value = Split<Method>::Value;
  for (std::size_t i = 0; i < values; ++i) {
    const auto value = load_unaligned<Value>(data + (i * sizeof(Value)));
    symbols[i] = Split<Method>::symbol(value);
    for (unsigned byte = 0; byte < Split<Method>::rest_bytes; ++byte)
      rests[(i * Split<Method>::rest_bytes) + byte] =
          static_cast<std::uint8_t>(Split<Method>::rest(value) >> (8 * byte));
  }
}

/// Writes the rests, and keeps and counts the symbols.
template <Packing Method>
SymbolCounts split_frame(std::span<const std::byte> data, SymbolRows<Method>& rows, std::uint8_t* rests) {
  // A few symbols make up most of a frame, and one counter for each would wait for its own last store.
  std::array<SymbolCounts, Split<Method>::group_values> partial{};
  for (auto row = rows.begin(); !data.empty(); ++row) {
    const std::size_t bytes = std::min<std::size_t>(data.size(), frame_row_bytes);
    const std::size_t values = bytes / sizeof(typename Split<Method>::Value);
    split_values<Method>(data.data(), values, row->data(), rests);
    for (std::size_t i = 0; i < values; i += partial.size()) {
      for (std::size_t k = 0; k < partial.size(); ++k) ++partial[k][(*row)[i + k]];
    }
    rests += values * Split<Method>::rest_bytes;
    data = data.subspan(bytes);
  }
  SymbolCounts counts{};
  for (const SymbolCounts& part : partial) {
    for (unsigned symbol = 0; symbol < symbol_count; ++symbol) counts[symbol] += part[symbol];
  }
  return counts;
}

class LaneWriter {
 public:
  explicit LaneWriter(const CodeLengths& lengths) {
    std::uint64_t next = 0;
    for (const std::uint8_t symbol : CodeOrder(lengths)) {
      codes_[symbol] = next | lengths[symbol];
      next += std::uint64_t{1} << (64 - lengths[symbol]);
    }
  }

  /// Gives the lane's end, and may write zeros to the 8 bytes from there on.
  template <Packing Method>
  std::uint8_t* write(const SymbolRows<Method>& rows, unsigned lane, unsigned groups,
                      std::uint8_t* out) const {
    constexpr unsigned group_values = Split<Method>::group_values;
    std::uint64_t bits = 0;
    std::uint64_t held = 0;  // in its low byte
    for (unsigned row = 0; row < groups; ++row) {
      const std::uint8_t* symbols = rows[row].data() + (lane * group_values);
      for (unsigned first = 0; first < group_values; first += 4) {
        for (unsigned i = first; i < first + 4; ++i) {
          const std::uint64_t code = codes_[symbols[i]];
          bits |= code >> (held & 63);
          held += code;
        }
        bits &= ~std::uint64_t{255};
        store_unaligned(out, __builtin_bswap64(bits));
        out += (held & 56) / 8;
        bits <<= held & 56;
        held &= 7;
      }
    }
    if (held != 0) *out++ = static_cast<std::uint8_t>(bits >> 56);
    return out;
  }

 private:
  /// The code in the highest bits, and its length in the lowest.
  std::array<std::uint64_t, symbol_count> codes_{};
};

/// Gives the packed size, or 0 if packing isn't worth it.
template <Packing Method>
std::uint32_t pack_with(std::span<const std::byte> data, std::uint8_t* into) {
  alignas(64) SymbolRows<Method> rows;  // NOLINT(*-member-init)
  const SymbolCounts counts = split_frame<Method>(data, rows, into + sizeof(FrameHead));
  const CodeLengths lengths = best_code_lengths(counts);

  const unsigned lanes_offset = Split<Method>::lanes_offset(data.size());
  std::uint64_t most_bits = 7 * std::min<std::uint64_t>(lane_count, data.size() / group_bytes);
  for (unsigned symbol = 0; symbol < symbol_count; ++symbol) most_bits += counts[symbol] * lengths[symbol];
  // What is saved is a group at least, which leaves the writer its room.
  if (!is_worth_packing(lanes_offset + (most_bits / 8), data.size())) return 0;

  FrameHead head{};
  for (unsigned symbol = 0; symbol < symbol_count; ++symbol)
    head.lengths[symbol / 2] |= lengths[symbol] << (symbol % 2 * 4);
  const LaneWriter writer(lengths);
  std::uint8_t* out = into + lanes_offset;
  for (unsigned lane = 0; lane < lane_count; ++lane) {
    out = writer.write<Method>(rows, lane, groups_in_lane(lane, data.size()), out);
    head.lane_ends[lane] = static_cast<std::uint16_t>(out - (into + lanes_offset));
  }
  store_unaligned(into, head);
  const std::uint32_t packed_bytes = round_up(out - into, group_bytes);
  std::fill(out, into + packed_bytes, 0);
  return packed_bytes;
}

/// Its size is 0 if no method is worth it.
FST_VECTORIZED PackedFrame pack_by_best_method(std::span<const std::byte> data, std::uint8_t* into) {
  const std::uint64_t as_float8 = estimate_packed_bytes<Packing::float8>(data);
  const std::uint64_t as_float16 = estimate_packed_bytes<Packing::float16>(data);
  const std::uint64_t as_float32 = estimate_packed_bytes<Packing::float32>(data);
  const std::uint64_t least = std::min({as_float8, as_float16, as_float32});
  if (!is_worth_packing(least, data.size())) return {};
  if (least == as_float16) return {Packing::float16, pack_with<Packing::float16>(data, into)};
  if (least == as_float8) return {Packing::float8, pack_with<Packing::float8>(data, into)};
  return {Packing::float32, pack_with<Packing::float32>(data, into)};
}

}  // namespace

PackedFrame pack_frame(std::span<const std::byte> data, std::span<std::byte> into) {
  FST_ASSERT(data.size() % group_bytes == 0 &&
             data.size() <= std::min<std::size_t>(frame_bytes, into.size()));
  if (data.size() > sizeof(FrameHead)) {
    const PackedFrame packed = pack_by_best_method(data, reinterpret_cast<std::uint8_t*>(into.data()));
    if (packed.bytes != 0) return packed;
  }
  std::ranges::copy(data, into.begin());
  return {Packing::plain, static_cast<std::uint32_t>(data.size())};
}

}  // namespace fst
