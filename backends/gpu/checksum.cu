// CRC-32 of device memory. A block reads its tile in coalesced strides of 4 KiB. Each word of a thread's 16
// bytes is a CRC stream of its own, advanced a whole stride by four table look-ups, and the streams are
// shifted into place at the end.
#include "backends/gpu/tiles.cuh"

namespace fst::gpu {
namespace {

constexpr unsigned stride_bytes = block_threads * sizeof(Unit);
constexpr unsigned tile_bytes = 32 * stride_bytes;
constexpr unsigned regions_per_launch = 48;

FST_PORTABLE std::uint64_t message_bytes(const Region& region) {
  return region.rows == 0 ? 0 : (region.rows - 1) * region.message_pitch + region.row_bytes;
}

/// Between the region's rows the message counts as zeros.
__device__ std::uint32_t message_byte(const Region& region, std::uint64_t at) {
  if (region.rows == 1) return static_cast<std::uint32_t>(region.data[at]);
  const std::uint64_t col = at % region.message_pitch;
  if (col >= region.row_bytes) return 0;
  return static_cast<std::uint32_t>(region.data[at / region.message_pitch * region.pitch + col]);
}

__device__ Unit message_unit(const Region& region, std::uint64_t at) {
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

__global__ void __launch_bounds__(block_threads)
    checksum_kernel(const Batch<Region, regions_per_launch> batch, const CrcPowers* powers) {
  __shared__ std::uint32_t advance[4][256];
  const std::uint32_t one_stride = powers->of[1][stride_bytes / 256];
  for (unsigned k = 0; k < 4; ++k) advance[k][threadIdx.x] = crc_multiply(threadIdx.x << (8 * k), one_stride);
  sync_block();

  const unsigned item = batch.item_of(blockIdx.x);
  const Region region = batch.items[item];
  const std::uint64_t start = std::uint64_t{blockIdx.x - batch.first_tile[item]} * tile_bytes;
  const std::uint64_t rest = message_bytes(region) - start;
  const unsigned bytes = rest < tile_bytes ? static_cast<unsigned>(rest) : tile_bytes;

  Unit streams{};
  unsigned done = 0;  // where this thread's last unit ends
#pragma unroll 4
  for (unsigned at = threadIdx.x * sizeof(Unit); at + sizeof(Unit) <= bytes; at += stride_bytes) {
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
    for (unsigned w = 0; w < 4; ++w) linear = crc_multiply(linear ^ streams.word[w], powers->of[0][4]);
    linear = crc_shift(*powers, linear, bytes - done);
  }
  const unsigned odd = bytes / sizeof(Unit) * sizeof(Unit) + threadIdx.x;  // bytes past the last whole unit
  if (odd < bytes) linear ^= crc_shift(*powers, message_byte(region, start + odd), bytes - odd);

  linear = block_reduce(linear, [](std::uint32_t a, std::uint32_t b) { return a ^ b; });
  if (threadIdx.x == 0) atomicXor(region.sum, crc_shift(*powers, linear, rest - bytes + region.bytes_after));
}

}  // namespace

GPU(Error_t)
launch_checksums(std::span<const Region> regions, const CrcPowers* powers, GPU(Stream_t) stream) {
  const auto count_tiles = [](Region& region) {
    if (region.row_bytes == 0) return 0U;
    if (region.pitch == region.row_bytes && region.message_pitch == region.row_bytes) {
      region.row_bytes *= region.rows;
      region.rows = 1;
    }
    return static_cast<unsigned>((message_bytes(region) + tile_bytes - 1) / tile_bytes);
  };
  return launch_in_batches<Region, regions_per_launch>(
      regions, count_tiles, [&](const auto& batch, unsigned tiles) {
        checksum_kernel<<<tiles, block_threads, 0, stream>>>(batch, powers);
      });
}

}  // namespace fst::gpu
