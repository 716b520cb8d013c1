#pragma once

#include "checkpoint/catalog.hpp"
#include "fst/progress.hpp"

namespace fst {

/// Whether each file has a recorded hash. If not, check_sha256 is sure to throw.
bool all_have_sha256(const Catalog& catalog);

/// Compares each file with the SHA-256 that the hub's cache or download metadata records, and adds to
/// `diagnostics` that they held. Throws Error (integrity) on a mismatch, or else (unavailable) if a file has
/// none.
void check_sha256(const Catalog& catalog, Diagnostics& diagnostics, const OnProgress& on_progress);

}  // namespace fst
