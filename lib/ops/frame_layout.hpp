// The inside of a frame that isn't plain, as docs/packed-format.md specifies it, for the host and the GPUs.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ops/frame.hpp"
#include "ops/portable.hpp"

namespace fst {

constexpr unsigned symbol_count = 256;
constexpr unsigned longest_code = 12;
constexpr unsigned lane_count = 256;

/// The numbers of `longest_code` bits. A complete code begins each of them in exactly one way.
constexpr unsigned code_space = 1U << longest_code;

/// A row is one group of each lane.
constexpr unsigned frame_row_bytes = lane_count * group_bytes;
constexpr unsigned frame_rows = frame_bytes / frame_row_bytes;

/// What such a frame starts with.
struct FrameHead {
  std::uint8_t lengths[symbol_count / 2];
  std::uint16_t lane_ends[lane_count];

  [[nodiscard]] FST_PORTABLE unsigned length_of(unsigned symbol) const {
    return (lengths[symbol / 2] >> (symbol % 2 * 4)) & 15U;
  }
  [[nodiscard]] FST_PORTABLE unsigned lane_start(unsigned lane) const {
    return lane == 0 ? 0 : lane_ends[lane - 1];
  }
};
static_assert(sizeof(FrameHead) == 640);

/// How a method takes values apart.
template <Packing Method>
struct Split {
  using Value = std::conditional_t<Method == Packing::float32, std::uint32_t, std::uint16_t>;

  static constexpr unsigned rest_bytes = sizeof(Value) - 1;
  static constexpr unsigned group_values = group_bytes / sizeof(Value);

  FST_PORTABLE static std::uint8_t symbol(Value value) {
    if constexpr (Method == Packing::float8) {
      return static_cast<std::uint8_t>((value >> 3 & 0x0f) | (value >> 7 & 0xf0));
    } else {
      return static_cast<std::uint8_t>(value >> (8 * rest_bytes - 1));
    }
  }

  FST_PORTABLE static Value rest(Value value) {
    if constexpr (Method == Packing::float8) {
      return static_cast<Value>((value & 0x07) | (value >> 4 & 0x78) | (value >> 8 & 0x80));
    } else if constexpr (Method == Packing::float16) {
      return static_cast<Value>((value & 0x7f) | (value >> 8 & 0x80));
    } else {
      return (value & 0x7fffff) | (value >> 8 & 0x800000);
    }
  }

  /// Puts together the values of a 32-bit word, or of a vector of those. Each value's parts lie in the lowest
  /// bits of its place. The top byte of a 32-bit value's rest may be anything.
  template <class Words>
  FST_PORTABLE static Words join(Words symbols, Words rests) {
    if constexpr (Method == Packing::float8) {
      return (symbols & 0x000f000f) << 3 | (symbols & 0x00f000f0) << 7 | (rests & 0x00070007) |
             (rests & 0x00780078) << 4 | (rests & 0x00800080) << 8;
    } else if constexpr (Method == Packing::float16) {
      return symbols << 7 | (rests & 0x007f007f) | (rests & 0x00800080) << 8;
    } else {
      return symbols << 23 | (rests & 0x7fffff) | (rests & 0x800000) << 8;
    }
  }

  /// Where the first lane begins, in a frame that unpacks to `bytes`.
  FST_PORTABLE static unsigned lanes_offset(unsigned bytes) {
    return sizeof(FrameHead) + (bytes / sizeof(Value) * rest_bytes);
  }
};

FST_PORTABLE unsigned groups_in_lane(unsigned lane, unsigned bytes) {
  return (bytes / group_bytes + lane_count - 1 - lane) / lane_count;
}

/// Whether a frame whose last lane ends here has just the padding that it needs.
FST_PORTABLE bool ends_in_last_group(unsigned lanes_end, unsigned packed_bytes) {
  return lanes_end <= packed_bytes && packed_bytes - lanes_end < group_bytes;
}

/// Whether codes of so many bits, and then zeros, make up the lane. It reads no more than its last byte.
FST_PORTABLE bool fills_lane(unsigned bits, const std::uint8_t* lane, unsigned lane_bytes) {
  if ((bits + 7) / 8 != lane_bytes) return false;
  return lane_bytes == 0 || (lane[lane_bytes - 1] & ((1U << (8 * lane_bytes - bits)) - 1)) == 0;
}

}  // namespace fst
