#include "backends/gpu/launch.hpp"

#include <algorithm>
#include <array>

namespace fst::gpu {
namespace {

unsigned count_tiles(const Op& op) {
  if (op.cols == 0) return 0;
  if (op.uses_row_peaks()) return op.rows;
  const std::uint64_t work = std::uint64_t{op.rows} * (moves_bytes(op) ? units_per_row(op) : op.cols);
  const unsigned size = moves_bytes(op) ? tile_units : tile_elements;
  return static_cast<unsigned>((work + size - 1) / size);
}

/// Also joins rows that touch, which spares the kernel a division for each load.
unsigned count_tiles(Region& region) {
  if (region.row_bytes == 0) return 0;
  if (region.pitch == region.row_bytes && region.message_pitch == region.row_bytes) {
    region.row_bytes *= region.rows;
    region.rows = 1;
  }
  return static_cast<unsigned>((message_bytes(region) + tile_bytes - 1) / tile_bytes);
}

/// Fills batches from `items` and calls launch(batch, tiles) for each.
template <class ItemBatch, class Item, class Launch>
void launch_in_batches(std::span<const Item> items, const Launch& launch) {
  ItemBatch batch;
  for (std::size_t i = 0; i < items.size(); ++i) {
    batch.items[batch.count] = items[i];
    const unsigned tiles = batch.first_tile[batch.count] + count_tiles(batch.items[batch.count]);
    batch.first_tile[++batch.count] = tiles;
    if (batch.count < ItemBatch::capacity && i + 1 < items.size()) continue;
    if (tiles > 0) launch(batch, tiles);
    batch.count = 0;
  }
}

}  // namespace

void launch_ops(const Kernels& kernels, std::span<const Op> ops, GPU(Stream_t) stream) {
  launch_in_batches<OpBatch>(ops, [&](OpBatch& batch, unsigned tiles) {
    std::array<void*, 1> arguments{&batch};
    check(launch(kernels.ops, tiles, arguments.data(), stream), "launch the copy kernel");
  });
}

void launch_checksums(const Kernels& kernels, std::span<const Region> regions, const CrcPowers* powers,
                      GPU(Stream_t) stream) {
  launch_in_batches<RegionBatch>(regions, [&](RegionBatch& batch, unsigned tiles) {
    std::array<void*, 2> arguments{&batch, static_cast<void*>(&powers)};
    check(launch(kernels.checksum, tiles, arguments.data(), stream), "launch the checksum kernel");
  });
}

void launch_unpacking(const Kernels& kernels, const Unpacking& unpacking, std::span<const Frame> frames,
                      const CrcPowers* powers, GPU(Stream_t) stream) {
  FrameBatch batch{.unpacking = unpacking};
  std::array<void*, 2> arguments{&batch, static_cast<void*>(&powers)};
  while (!frames.empty()) {
    const auto count = static_cast<unsigned>(std::min<std::size_t>(frames.size(), FrameBatch::capacity));
    std::ranges::copy(frames.first(count), batch.frames);
    check(launch(kernels.unpack, count, arguments.data(), stream), "launch the unpacking kernel");
    frames = frames.subspan(count);
  }
}

}  // namespace fst::gpu
