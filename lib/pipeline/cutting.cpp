#include "pipeline/cutting.hpp"

#include <algorithm>

#include "sys/assert.hpp"

namespace fst {
namespace {

void aim(const Run& run, const Ledger& ledger, Piece& piece) {
  std::byte* scratch = run.scratch(piece.device);
  if (piece.scales) piece.op.scales = scratch + *piece.scales;
  if (!piece.output) {
    if (!piece.op.is_byte_copy()) return;
    FST_ASSERT(piece.target.end() <= run.sizes.scratch_bytes);
    piece.op.dst = scratch + piece.target.offset;
    return;
  }
  piece.op.tally = ledger.tally_of(*piece.output);
  if (!run.destination.keeps_outputs()) return;
  const Placement placement = run.destination.placement_of(*piece.output);
  const Buffer& buffer = run.destination.buffers()[placement.buffer];
  const Extent target = in_memory(run.layout.outputs[*piece.output], piece.target);
  FST_ASSERT(placement.offset + target.end() <= buffer.bytes);
  piece.op.dst = buffer.base + placement.offset + target.offset;
  piece.op.dst_pitch = target.pitch;
}

/// A source with a stored checksum can only be checked whole, however little of it is kept.
bool may_skip_bytes(const Run& run, const Window& window) {
  if (run.settings.path == Path::direct) return true;
  return run.layout.skips_bytes() &&
         std::ranges::none_of(run.schedule.sources_of(window), [&](std::uint32_t source) {
           return run.catalog.tensors[source].stored_crc.has_value();
         });
}

}  // namespace

void cut_once(const Run& run, const Ledger& ledger, Slot& slot) {
  const std::lock_guard lock(slot.cutting);
  if (slot.is_cut) return;
  const Window& window = run.schedule.windows[slot.window];
  cut_pieces(run.catalog, run.layout, run.schedule, window, slot.pieces);
  slot.copies.clear();
  slot.wanted.clear();
  slot.reads_whole = !may_skip_bytes(run, window);
  for (Piece& piece : slot.pieces) {
    FST_ASSERT(piece.source.bytes() == 0 ||
               (piece.source.offset >= window.begin && piece.source.end() <= window.end));
    aim(run, ledger, piece);
    if (run.is_copied(piece.output)) slot.copies.push_back(&piece);
    slot.wanted.push_back(piece.source);
  }
  if (run.devices.size() > 1) std::ranges::sort(slot.copies, {}, &Piece::source);
  const bool fills_window = !slot.pieces.empty() && slot.pieces.front().source.offset == window.begin &&
                            slot.pieces.back().source.end() == window.end;
  const bool in_place = run.settings.path == Path::host && fills_window && is_one_run(run, slot.pieces);
  slot.final_place = in_place ? slot.pieces.front().op.dst : nullptr;
  slot.is_cut = true;
}

bool is_one_run(const Run& run, std::span<const Piece> pieces) {
  if (!run.destination.keeps_outputs()) return false;
  const Piece& first = pieces.front();
  const auto buffer_of = [&](const Piece& piece) {
    return run.destination.placement_of(*piece.output).buffer;
  };
  std::uint64_t bytes = 0;
  for (const Piece& piece : pieces) {
    const bool dense = piece.op.rows == 1 || piece.op.dst_pitch == piece.op.cols;
    if (!run.is_copied(piece.output) || !piece.source.contiguous() || !dense) return false;
    if (piece.source.offset != first.source.offset + bytes || buffer_of(piece) != buffer_of(first))
      return false;
    if (piece.op.dst != first.op.dst + bytes) return false;
    bytes += piece.source.bytes();
  }
  return true;
}

}  // namespace fst
