// Tells apart checkpoints that have the same headers, as a model and its fine-tunes do.
#pragma once

#include <cstdint>

#include "checkpoint/catalog.hpp"

namespace fst {

/// Covers the checkpoint and the options that choose its tensors, and is equal for every rank and for copies
/// on other machines. It reads only a sample of the data, so it can show a difference but can't rule one out.
std::uint32_t fingerprint_of(const Catalog& catalog, const Options& options);

}  // namespace fst
