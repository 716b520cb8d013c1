#include "pipeline/gathering.hpp"

#include <algorithm>

#include "sys/assert.hpp"
#include "sys/copy.hpp"

namespace fst {
namespace {

/// Pieces that lie among one another in the file, as the columns of a matrix do.
struct Cluster {
  std::span<Piece> pieces;
  Range range;
  std::uint64_t kept = 0;  ///< more than the range, if pieces overlap
};

Cluster first_cluster(std::span<Piece> pieces) {
  const Extent& first = pieces.front().source;
  Cluster cluster{.range = {first.offset, first.end()}, .kept = first.bytes()};
  std::size_t count = 1;
  for (; count < pieces.size() && pieces[count].source.offset < cluster.range.end; ++count) {
    const Extent& source = pieces[count].source;
    cluster.range.end = std::max(cluster.range.end, source.end());
    if (source != pieces[count - 1].source) cluster.kept += source.bytes();
  }
  cluster.pieces = pieces.first(count);
  return cluster;
}

}  // namespace

void plan_gathering(const Run& run, Portion& portion) {
  const std::byte* staging = run.staging(portion.slot->device, portion.slot->index);
  std::vector<Gathering>& gatherings = portion.gatherings;
  std::uint64_t used = 0;
  const auto append = [&](const Extent& source) {
    gatherings.push_back({source, used});
    used += source.bytes();
  };
  for (std::span<Piece> rest = portion.pieces; !rest.empty();) {
    const auto [pieces, range, kept] = first_cluster(rest);
    rest = rest.subspan(pieces.size());
    const bool whole = kept >= range.size();
    if (whole) append({range.begin, 1, range.size(), range.size()});
    for (Piece& piece : pieces) {
      if (!whole && (gatherings.empty() || gatherings.back().source != piece.source)) append(piece.source);
      const auto& [source, offset] = gatherings.back();
      piece.op.src = staging + offset + (piece.source.offset - source.offset) + piece.lead;
      piece.op.src_pitch = whole ? piece.source.pitch : piece.source.row_bytes;
    }
  }
  FST_ASSERT(used <= run.sizes.window_bytes);
  portion.upload = {portion.slot->memory.get(), used};
}

void gather(const OpenWindow& open, Range chunk, const std::byte* data) {
  for (const Portion& portion : open.portions) {
    for (const Gathering& gathering : portion.gatherings) {
      const Extent& source = gathering.source;
      if (source.offset >= chunk.end) break;
      if (source.end() <= chunk.begin) continue;
      std::byte* packed = portion.slot->memory.get() + gathering.offset;
      clip(source, 1, chunk, [&](const Cells& cells) {
        const Extent rows = within(source, 1, cells);
        copy_rows_past_cache(packed + (cells.row * source.row_bytes) + cells.col,
                             data + (rows.offset - chunk.begin), rows.rows, rows.row_bytes, rows.pitch);
      });
    }
  }
}

}  // namespace fst
