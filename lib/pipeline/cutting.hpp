// Turns a slot's window into pieces that point at their destinations.
#pragma once

#include <span>

#include "pipeline/ledger.hpp"
#include "pipeline/run.hpp"
#include "pipeline/slot.hpp"

namespace fst {

/// Fills in the slot's pieces and all that follows from them, unless another thread has.
void cut_once(const Run& run, const Ledger& ledger, Slot& slot);

/// Whether the pieces are one run of bytes in the file and one in a buffer. That common case needs no op.
bool is_one_run(const Run& run, std::span<const Piece> pieces);

}  // namespace fst
