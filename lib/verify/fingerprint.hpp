// Tells apart checkpoints that have the same headers, as a model and its fine-tunes do.
#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/catalog.hpp"

namespace fst {

/// Covers every tensor that the options choose, and is equal for every rank and for copies on other machines.
/// Of a large checkpoint with no stored checksums it reads only samples, so it can show a difference but
/// can't rule one out.
std::uint32_t fingerprint_of(const Catalog& catalog, const Options& options);

/// Of saved ranks that load as they are, fingerprint_of() knows only the set's id, and neither release 0.1
/// nor vLLM made one from the values. This covers those of rank 0, unless that rank is on another host.
std::optional<std::uint32_t> fingerprint_of_first_rank(const Catalog& catalog, const Options& options);

}  // namespace fst
