// What the kernels share. They assume no warp width: threads meet only in shared memory.
#pragma once

#include <cstdint>
#include <span>

#include "backends/gpu/kernels.hpp"

namespace fst::gpu {

constexpr unsigned block_threads = 256;

/// Items cut into tiles, a block each. It travels as the kernel's argument, so a launch needs no other copy.
template <class Item, unsigned Capacity>
struct Batch {
  unsigned count = 0;
  unsigned first_tile[Capacity + 1] = {};
  Item items[Capacity];

  __device__ unsigned item_of(unsigned tile) const {
    unsigned item = 0;
    while (first_tile[item + 1] <= tile) ++item;
    return item;
  }
};

/// Fills batches from `items` and calls launch(batch, tiles) for each.
template <class Item, unsigned Capacity, class CountTiles, class Launch>
GPU(Error_t)
launch_in_batches(std::span<const Item> items, const CountTiles& count_tiles, const Launch& launch) {
  Batch<Item, Capacity> batch;
  for (std::size_t i = 0; i < items.size(); ++i) {
    batch.items[batch.count] = items[i];
    const unsigned tiles = batch.first_tile[batch.count] + count_tiles(batch.items[batch.count]);
    batch.first_tile[++batch.count] = tiles;
    if (batch.count < Capacity && i + 1 < items.size()) continue;
    if (tiles > 0) launch(batch, tiles);
    batch.count = 0;
  }
  return GPU(GetLastError)();
}

struct alignas(16) Unit {
  std::uint32_t word[4];
};

/// Sixteen bytes from any address, through aligned loads of only the words that hold them.
__device__ inline Unit load_unit(const std::byte* address) {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  if (number % sizeof(Unit) == 0) return *reinterpret_cast<const Unit*>(address);
  const unsigned shift = number % 4 * 8;
  const auto* words = reinterpret_cast<const std::uint32_t*>(address - number % 4);
  const std::uint32_t in[5] = {words[0], words[1], words[2], words[3], shift != 0 ? words[4] : 0};
  Unit unit;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    unit.word[i] = static_cast<std::uint32_t>((std::uint64_t{in[i + 1]} << 32 | in[i]) >> shift);
  return unit;
}

/// Whether any thread of the block says yes.
__device__ inline bool block_any(bool yes) {
  __shared__ unsigned any;
  sync_block();
  if (threadIdx.x == 0) any = 0;
  sync_block();
  if (yes) any = 1;
  sync_block();
  return any != 0;
}

/// Combines a value from every thread of the block, and gives each the result.
template <class T, class Combine>
__device__ T block_reduce(T value, const Combine& combine) {
  __shared__ T values[block_threads];
  sync_block();
  values[threadIdx.x] = value;
  sync_block();
  for (unsigned width = block_threads / 16; width > 0; width /= 16) {
    if (threadIdx.x < width) {
      for (unsigned i = 1; i < 16; ++i) value = combine(value, values[threadIdx.x + i * width]);
      values[threadIdx.x] = value;
    }
    sync_block();
  }
  return values[0];
}

}  // namespace fst::gpu
