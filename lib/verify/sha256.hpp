#pragma once

#include "checkpoint/catalog.hpp"
#include "fst/progress.hpp"

namespace fst {

/// Compares each file with the SHA-256 that the hub's cache or download metadata records. Throws Error
/// (integrity) on a mismatch; adds to `diagnostics` what held, and which files have no recorded hash.
void check_sha256(const Catalog& catalog, Diagnostics& diagnostics, const OnProgress& on_progress);

}  // namespace fst
