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
  Extent source;                        ///< the bytes of the file that the op reads
  std::uint64_t lead = 0;               ///< from source.offset to the op's element (0, 0)
  std::uint64_t in_scratch = 0;         ///< in a window from scratch memory: where source.offset lies there
  std::optional<std::uint32_t> output;  ///< absent for work on a scratch copy
  Extent target;                        ///< in the output's unpadded bytes, or else in scratch memory
  std::optional<std::uint64_t> scales;  ///< in scratch memory
};

/// Replaces `pieces` with the window's, ordered by device and then by source.
void cut_pieces(const Catalog& catalog, const Layout& layout, const Schedule& schedule, const Window& window,
                std::vector<Piece>& pieces);

}  // namespace fst
