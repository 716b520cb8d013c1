#include "pipeline/cutting.hpp"

#include <algorithm>

#include "pipeline/gathering.hpp"
#include "pipeline/unpacking.hpp"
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
  if (window.packed) return false;  // its stretches have left out all that can be
  if (run.settings.path == Path::direct) return true;
  if (run.settings.path == Path::bus && !run.gathers()) return false;  // it is uploaded and summed whole
  return run.layout.skips_bytes() &&
         std::ranges::none_of(run.schedule.sources_of(window), [&](std::uint32_t source) {
           return run.catalog.tensors[source].stored_crc.has_value();
         });
}

/// Points each op at where its bytes will be within the device's reach.
void bind_portion(const Run& run, const OpenWindow& open, Portion& portion) {
  const Window& window = run.schedule.windows[open.index];
  const unsigned device = portion.slot->device;
  if (window.from_scratch) {
    for (Piece& piece : portion.pieces)
      bind_sources({&piece, 1}, run.scratch(device) + piece.in_scratch, piece.source.offset);
  } else if (run.gathers()) {
    plan_gathering(run, portion);
  } else if (run.settings.path == Path::bus) {
    portion.upload = {first_byte_read(run, open, portion), range_read(run, open).size()};
    bind_sources(portion.pieces, run.staging(device, portion.slot->index), window.begin);
  } else {
    bind_sources(portion.pieces, first_byte_read(run, open, portion), window.begin);
  }
}

}  // namespace

void bind_sources(std::span<Piece> pieces, const std::byte* address, std::uint64_t offset) {
  for (Piece& piece : pieces) {
    piece.op.src = address + (piece.source.offset - offset) + piece.lead;
    piece.op.src_pitch = piece.source.pitch;
  }
}

void cut_once(const Run& run, const Ledger& ledger, OpenWindow& open) {
  const std::lock_guard lock(open.cutting);
  if (open.is_cut) return;
  const Window& window = run.schedule.windows[open.index];
  cut_pieces(run.catalog, run.layout, run.schedule, window, open.pieces);
  open.copies.clear();
  open.wanted.clear();
  open.reads_whole = !may_skip_bytes(run, window);
  for (Piece& piece : open.pieces) {
    FST_ASSERT(window.concerns(piece.device));
    FST_ASSERT(piece.source.bytes() == 0 ||
               (piece.source.offset >= window.begin && piece.source.end() <= window.end));
    aim(run, ledger, piece);
    if (run.is_copied(piece.output)) open.copies.push_back(&piece);
    open.wanted.push_back(piece.source);
  }
  for (Portion& portion : open.portions) {
    portion.pieces = std::ranges::equal_range(open.pieces, portion.slot->device, {}, &Piece::device);
    if (!window.packed) bind_portion(run, open, portion);
  }
  if (window.packed) {
    share_frames(run, open);
  } else if (run.is_vouched_for(window)) {
    open.portions.front().vouched = {window.range()};
  }
  if (run.devices.size() > 1) std::ranges::sort(open.copies, {}, &Piece::source);
  const bool fills_window = !open.pieces.empty() && open.pieces.front().source.offset == window.begin &&
                            open.pieces.back().source.end() == window.end;
  const bool in_place =
      run.settings.path == Path::host && !window.packed && fills_window && is_one_run(run, open.pieces);
  open.final_place = in_place ? open.pieces.front().op.dst : nullptr;
  open.is_cut = true;
}

bool is_one_run(const Run& run, std::span<const Piece> pieces) {
  if (!run.destination.keeps_outputs()) return false;
  const Piece& first = pieces.front();
  const auto buffer_of = [&](const Piece& piece) {
    return run.destination.placement_of(*piece.output).buffer;
  };
  std::uint64_t bytes = 0;
  for (const Piece& piece : pieces) {
    const Op& op = piece.op;
    const bool dense = op.rows == 1 || (op.src_pitch == op.cols && op.dst_pitch == op.cols);
    if (!run.is_copied(piece.output) || !dense || buffer_of(piece) != buffer_of(first)) return false;
    if (op.src != first.op.src + bytes || op.dst != first.op.dst + bytes) return false;
    bytes += piece.source.bytes();
  }
  return true;
}

}  // namespace fst
