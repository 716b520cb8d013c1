// CRC-32 of device memory. A block reads its tile in coalesced strides of 4 KiB. Each word of a thread's 16
// bytes is a CRC stream of its own, advanced a whole stride by four table look-ups, and the streams are
// shifted into place at the end.
#pragma once

#include "backends/gpu/tiles.cuh"

namespace fst::gpu {
namespace {

/// Between the region's rows the message counts as zeros.
__device__ std::uint32_t message_byte(const Region& region, std::uint64_t at) {
  if (region.rows == 1) return static_cast<std::uint32_t>(region.data[at]);
  const std::uint64_t col = at % region.message_pitch;
  if (col >= region.row_bytes) return 0;
  return static_cast<std::uint32_t>(region.data[at / region.message_pitch * region.pitch + col]);
}

/// Inlined by force, like its caller, or AMD's compiler keeps the region in scratch memory.
__device__ inline __attribute__((always_inline)) Unit message_unit(const Region& region, std::uint64_t at) {
  if (region.rows == 1) return load_unit(region.data + at);
  const std::uint64_t row = at / region.message_pitch;
  const std::uint64_t col = at - row * region.message_pitch;
  if (col + sizeof(Unit) <= region.row_bytes) return load_unit(region.data + row * region.pitch + col);
  Unit unit{};
  if (col >= region.row_bytes && col + sizeof(Unit) <= region.message_pitch) return unit;
#pragma unroll
  for (unsigned w = 0; w < 4; ++w) {
#pragma unroll 1
    for (unsigned i = 0; i < 4; ++i) unit.word[w] |= message_byte(region, at + 4 * w + i) << (8 * i);
  }
  return unit;
}

/// The linear part of `bytes` of the message from `start` on, at most a tile, which the whole block takes. It
/// sees all that the block has written.
__device__ inline __attribute__((always_inline)) std::uint32_t tile_crc(const Region& region,
                                                                        std::uint64_t start, unsigned bytes,
                                                                        const CrcPowers& powers) {
  __shared__ std::uint32_t advance[4][256];
  const std::uint32_t one_stride = powers.of[1][stride_bytes / 256];
  for (unsigned k = 0; k < 4; ++k)
    advance[k][thread_index()] = crc_multiply(thread_index() << (8 * k), one_stride);
  sync_block();

  Unit streams{};
  unsigned done = 0;  // where this thread's last unit ends
#pragma unroll 4
  for (unsigned at = thread_index() * sizeof(Unit); at + sizeof(Unit) <= bytes; at += stride_bytes) {
    const Unit unit = message_unit(region, start + at);
#pragma unroll
    for (unsigned w = 0; w < 4; ++w) {
      const std::uint32_t s = streams.word[w];
      streams.word[w] = advance[0][s & 255] ^ advance[1][s >> 8 & 255] ^ advance[2][s >> 16 & 255] ^
                        advance[3][s >> 24] ^ unit.word[w];
    }
    done = at + sizeof(Unit);
  }
  std::uint32_t linear = 0;
  if (done > 0) {
#pragma unroll
    for (unsigned w = 0; w < 4; ++w) linear = crc_multiply(linear ^ streams.word[w], powers.of[0][4]);
    linear = crc_shift(powers, linear, bytes - done);
  }
  const unsigned odd =
      bytes / sizeof(Unit) * sizeof(Unit) + thread_index();  // bytes past the last whole unit
  if (odd < bytes) linear ^= crc_shift(powers, message_byte(region, start + odd), bytes - odd);

  return block_reduce(linear, [](std::uint32_t a, std::uint32_t b) { return a ^ b; });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(block_threads)
    fst_checksum(const RegionBatch batch, const CrcPowers* powers) {
  const unsigned item = batch.item_of(block_index());
  const Region region = batch.items[item];
  const std::uint64_t start = std::uint64_t{block_index() - batch.first_tile[item]} * tile_bytes;
  const std::uint64_t rest = message_bytes(region) - start;
  const unsigned bytes = rest < tile_bytes ? static_cast<unsigned>(rest) : tile_bytes;
  const std::uint32_t linear = tile_crc(region, start, bytes, *powers);
  if (thread_index() == 0)
    atomicXor(region.sum, crc_shift(*powers, linear, rest - bytes + region.bytes_after));
}

}  // namespace fst::gpu
