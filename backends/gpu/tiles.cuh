// What the kernels share. They assume no warp width: threads meet only in shared memory.
#pragma once

#include <cstdint>

#include "backends/gpu/batch.hpp"

namespace fst::gpu {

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
  if (thread_index() == 0) any = 0;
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
  values[thread_index()] = value;
  sync_block();
  for (unsigned width = block_threads / 16; width > 0; width /= 16) {
    if (thread_index() < width) {
      for (unsigned i = 1; i < 16; ++i) value = combine(value, values[thread_index() + i * width]);
      values[thread_index()] = value;
    }
    sync_block();
  }
  return values[0];
}

}  // namespace fst::gpu
