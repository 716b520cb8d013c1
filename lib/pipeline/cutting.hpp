// Turns a window into pieces that point at their sources and their destinations.
#pragma once

#include <span>

#include "pipeline/ledger.hpp"
#include "pipeline/open_window.hpp"
#include "pipeline/run.hpp"

namespace fst {

/// Fills in the window's pieces and all that follows from them, unless another thread has.
void cut_once(const Run& run, const Ledger& ledger, OpenWindow& open);

/// Whether the pieces are one run of bytes where the ops read and one where they write. That needs no op.
bool is_one_run(const Run& run, std::span<const Piece> pieces);

}  // namespace fst
