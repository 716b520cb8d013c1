// Unpacking frames, a block each. Thread t builds the code of symbol t and then decodes lane t, so the
// block's stores are coalesced. Nothing that a frame holds becomes an address before it is checked or
// clamped.
#pragma once

#include "backends/gpu/checksum.cuh"
#include "ops/frame_layout.hpp"

namespace fst::gpu {
namespace {

static_assert(block_threads == lane_count && block_threads == symbol_count && sizeof(Unit) == group_bytes &&
              tile_bytes == frame_bytes);

/// For each string of `longest_code` bits, the symbol whose code it begins with, above that code's length.
using CodeTable = std::uint16_t[code_space];

/// `length` is that of this thread's symbol. Tells all threads alike whether the code is complete.
__device__ bool build_code_table(unsigned length, CodeTable& table) {
  struct alignas(8) Code {
    unsigned order;  ///< sorts as the codes do, and the symbols that have none last
    unsigned size;   ///< its share of the code space, above a 1 that counts it
  };
  __shared__ Code codes[symbol_count];
  __shared__ std::uint16_t sorted_starts[symbol_count + 1];
  __shared__ std::uint16_t sorted_entries[symbol_count];
  constexpr unsigned count_bits = 9;

  const unsigned symbol = thread_index();
  const unsigned order = ((length - 1) & 15) << 8 | symbol;
  // A length that is too great overfills the space by itself.
  const unsigned share = length == 0 ? 0 : length > longest_code ? code_space + 1 : code_space >> length;
  codes[symbol] = {order, share << count_bits | 1};
  sync_block();

  unsigned before = 0;
  unsigned all = 0;
#pragma unroll 8
  for (unsigned other = 0; other < symbol_count; ++other) {
    const Code code = codes[other];
    before += code.order < order ? code.size : 0;
    all += code.size;
  }
  if (all >> count_bits != code_space) return false;
  const unsigned rank = before % (1U << count_bits);
  sorted_starts[rank] = static_cast<std::uint16_t>(before >> count_bits);
  sorted_entries[rank] = static_cast<std::uint16_t>(symbol << 8 | length);
  if (symbol == 0) sorted_starts[symbol_count] = code_space;
  sync_block();

  // One code may fill half of the table, so the threads share it out by position.
  constexpr unsigned thread_entries = code_space / block_threads;
  const unsigned first = thread_index() * thread_entries;
  unsigned found = 0;
  for (unsigned step = symbol_count / 2; step > 0; step /= 2) {
    if (sorted_starts[found + step] <= first) found += step;
  }
  for (unsigned entry = first; entry < first + thread_entries; ++entry) {
    if (sorted_starts[found + 1] <= entry) ++found;
    table[entry] = sorted_entries[found];
  }
  sync_block();
  return true;
}

/// Reads codes through aligned words. Past the frame's end it reads the last word again.
class LaneReader {
 public:
  __device__ LaneReader(const std::uint8_t* packed, unsigned packed_bytes, unsigned start)
      : words_(reinterpret_cast<const std::uint32_t*>(packed)),
        last_word_(packed_bytes / 4 - 1),
        next_word_(start / 4) {
    load_ahead();
    refill();
    skip(start % 4 * 8);
  }

  /// The first is in the low half.
  __device__ std::uint32_t take_two(const CodeTable& table) {
    if (held_ < 2 * longest_code) refill();
    const unsigned first = take(table);
    return first | take(table) << 16;
  }

  /// In bits, from the start of the frame.
  [[nodiscard]] __device__ unsigned position() const { return 32 * next_word_ - held_; }

 private:
  __device__ unsigned take(const CodeTable& table) {
    const unsigned entry = table[bits_ >> (64 - longest_code)];
    skip(entry & 15);
    return entry >> 8;
  }

  __device__ void skip(unsigned bits) {
    bits_ <<= bits;
    held_ -= bits;
  }

  __device__ void refill() {
    const std::uint32_t word = ahead_ << 24 | (ahead_ & 0xff00) << 8 | (ahead_ >> 8 & 0xff00) | ahead_ >> 24;
    bits_ |= std::uint64_t{word} << (32 - held_);
    held_ += 32;
    ++next_word_;
    load_ahead();
  }

  __device__ void load_ahead() { ahead_ = words_[next_word_ < last_word_ ? next_word_ : last_word_]; }

  const std::uint32_t* words_;
  unsigned last_word_;
  unsigned next_word_;
  std::uint32_t ahead_ = 0;  ///< the next word, loaded early to hide the wait
  std::uint64_t bits_ = 0;   ///< from the top down
  unsigned held_ = 0;
};

template <Packing Method>
__device__ Unit decode_group(LaneReader& lane, const CodeTable& table, const std::uint32_t* rests) {
  Unit group;
  if constexpr (Method == Packing::float32) {
    const std::uint32_t in[3] = {rests[0], rests[1], rests[2]};
    const std::uint32_t rest[4] = {in[0], in[0] >> 24 | in[1] << 8, in[1] >> 16 | in[2] << 16, in[2] >> 8};
#pragma unroll
    for (unsigned w = 0; w < 4; w += 2) {
      const std::uint32_t symbols = lane.take_two(table);
      group.word[w] = Split<Method>::join(symbols & 255, rest[w]);
      group.word[w + 1] = Split<Method>::join(symbols >> 16, rest[w + 1]);
    }
  } else {
    const std::uint32_t in[2] = {rests[0], rests[1]};
#pragma unroll
    for (unsigned w = 0; w < 4; ++w) {
      const std::uint32_t two = in[w / 2] >> (w % 2 * 16);
      group.word[w] = Split<Method>::join(lane.take_two(table), (two & 0xff) | (two & 0xff00) << 8);
    }
  }
  return group;
}

/// Whether this thread's part of the frame is well formed.
template <Packing Method>
__device__ bool decode_lane(const Frame& frame, const std::uint8_t* packed, const CodeTable& table,
                            Unit* groups) {
  const auto& head = *reinterpret_cast<const FrameHead*>(packed);
  const unsigned lane = thread_index();
  const unsigned lanes_offset = Split<Method>::lanes_offset(frame.bytes);
  const unsigned start = lanes_offset + head.lane_start(lane);
  const unsigned end = lanes_offset + head.lane_ends[lane];
  // The rests lie before the lanes, so this puts them in the frame too.
  if (start > end || end > frame.packed_bytes) return false;
  if (lane == lane_count - 1) {
    if (!ends_in_last_group(end, frame.packed_bytes)) return false;
    unsigned padding = 0;
    for (unsigned at = end; at < frame.packed_bytes; ++at) padding |= packed[at];
    if (padding != 0) return false;
  }

  constexpr unsigned rest_words = Split<Method>::group_values * Split<Method>::rest_bytes / 4;
  const auto* rests = reinterpret_cast<const std::uint32_t*>(packed + sizeof(FrameHead));
  LaneReader reader(packed, frame.packed_bytes, start);
#pragma unroll 1
  for (unsigned group = lane; group < frame.bytes / group_bytes; group += lane_count)
    groups[group] = decode_group<Method>(reader, table, rests + group * rest_words);
  return fills_lane(reader.position() - 8 * start, packed + start, end - start);
}

/// Tells all threads alike whether the frame is well formed.
__device__ bool decode_frame(const Frame& frame, const std::uint8_t* packed, Unit* groups) {
  __shared__ CodeTable table;
  if (frame.packed_bytes < sizeof(FrameHead)) return false;
  if (!build_code_table(reinterpret_cast<const FrameHead*>(packed)->length_of(thread_index()), table))
    return false;
  bool is_sound = false;
  if (frame.packing == Packing::float8) is_sound = decode_lane<Packing::float8>(frame, packed, table, groups);
  if (frame.packing == Packing::float16)
    is_sound = decode_lane<Packing::float16>(frame, packed, table, groups);
  if (frame.packing == Packing::float32)
    is_sound = decode_lane<Packing::float32>(frame, packed, table, groups);
  return !block_any(!is_sound);
}

/// The two don't overlap, so a thread can have several loads under way before its first store.
__device__ void copy_groups(const Unit* __restrict__ from, unsigned count, Unit* __restrict__ groups) {
#pragma unroll 4
  for (unsigned group = thread_index(); group < count; group += block_threads) groups[group] = from[group];
}

}  // namespace

extern "C" __global__ void __launch_bounds__(block_threads)
    fst_unpack(const FrameBatch batch, const CrcPowers* powers) {
  const Frame frame = batch.frames[block_index()];
  const std::byte* packed = batch.unpacking.packed + frame.from;
  std::byte* unpacked = batch.unpacking.unpacked + frame.to;
  auto* groups = reinterpret_cast<Unit*>(unpacked);

  bool is_sound = true;
  if (frame.packing == Packing::plain) {
    copy_groups(reinterpret_cast<const Unit*>(packed), frame.bytes / group_bytes, groups);
  } else {
    is_sound = decode_frame(frame, reinterpret_cast<const std::uint8_t*>(packed), groups);
  }
  const Region written{.data = unpacked, .row_bytes = frame.bytes};
  is_sound = is_sound && tile_crc(written, 0, frame.bytes, *powers) == frame.crc;
  if (!is_sound && thread_index() == 0) atomicMax(batch.unpacking.fault, frame.to + 1);
}

}  // namespace fst::gpu
