// What a launch and its kernel agree on: the argument, and how each item is cut into tiles.
#pragma once

#include <cstdint>

#include "ops/crc_math.hpp"
#include "ops/frame.hpp"
#include "ops/op.hpp"

namespace fst::gpu {

constexpr unsigned block_threads = 256;

/// Items cut into tiles, a block each. It travels as the kernel's argument, so a launch needs no other copy.
template <class Item, unsigned Capacity>
struct Batch {
  static constexpr unsigned capacity = Capacity;

  unsigned count = 0;
  unsigned first_tile[Capacity + 1] = {};
  Item items[Capacity];

  [[nodiscard]] FST_PORTABLE unsigned item_of(unsigned tile) const {
    unsigned item = 0;
    while (first_tile[item + 1] <= tile) ++item;
    return item;
  }
};

using OpBatch = Batch<Op, 32>;
using RegionBatch = Batch<Region, 48>;

/// Each frame is one tile.
struct FrameBatch {
  static constexpr unsigned capacity = 128;

  Unpacking unpacking;
  Frame frames[capacity];
};
static_assert(sizeof(FrameBatch) < 4000, "a kernel's arguments may take 4 KiB");

/// What a thread loads or stores at once.
struct alignas(16) Unit {
  std::uint32_t word[4];
};

constexpr unsigned tile_units = 4 * block_threads;      ///< of an op that moves bytes
constexpr unsigned tile_elements = 16 * block_threads;  ///< of an op that converts

FST_PORTABLE bool moves_bytes(const Op& op) { return op.is_byte_copy() || op.conversion == Conversion::zero; }

/// Units are aligned in the destination, so an unaligned row touches one more.
FST_PORTABLE unsigned units_per_row(const Op& op) {
  const bool aligned =
      (reinterpret_cast<std::uintptr_t>(op.dst) | (op.rows > 1 ? op.dst_pitch : 0)) % sizeof(Unit) == 0;
  return (op.cols + sizeof(Unit) - 1) / sizeof(Unit) + (aligned ? 0 : 1);
}

constexpr unsigned stride_bytes = block_threads * sizeof(Unit);
constexpr unsigned tile_bytes = 32 * stride_bytes;  ///< of a region's message

FST_PORTABLE std::uint64_t message_bytes(const Region& region) {
  return region.rows == 0 ? 0 : (region.rows - 1) * region.message_pitch + region.row_bytes;
}

}  // namespace fst::gpu
