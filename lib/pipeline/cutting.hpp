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

/// Points each op at its bytes, given the address at which a device has the byte at `offset`.
void bind_sources(std::span<Piece> pieces, const std::byte* address, std::uint64_t offset);

}  // namespace fst
