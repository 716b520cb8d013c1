// A window's ops, made only when it runs: a large model has millions.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/op.hpp"
#include "schedule/geometry.hpp"
#include "schedule/schedule.hpp"

namespace fst {

/// An op with offsets in place of addresses.
struct Piece {
  Op op;
  unsigned device = 0;
  unsigned rank = 0;
  Extent source;           ///< the bytes of the file that the op reads
  std::uint64_t lead = 0;  ///< from source.offset to the op's element (0, 0)
  std::uint64_t held = 0;  ///< in a window from a hold: where source.offset lies in scratch memory
  std::optional<std::uint32_t> output;  ///< absent for work on a hold
  Extent target;                        ///< in the output's unpadded bytes, or else in scratch memory
  std::optional<std::uint64_t> scales;  ///< in scratch memory
};

/// Replaces `pieces` with the window's, ordered by device and then by source.
void cut_pieces(const Catalog& catalog, const Layout& layout, const Schedule& schedule, const Window& window,
                std::vector<Piece>& pieces);

/// The same for any rectangle of the window's window, but only the pieces of Route::copied outputs, ordered
/// by source.
void cut_copies(const Catalog& catalog, const Layout& layout, const Schedule& schedule, Window window,
                std::uint64_t begin, std::uint64_t end, std::vector<Piece>& pieces);

/// Replaces `ranges` with those of `within` that the pieces read, in order, joined across smaller gaps.
void needed_ranges(std::span<const Piece> pieces, Range within, std::uint64_t smallest_gap,
                   std::vector<Range>& ranges);

}  // namespace fst
