// How small a checkpoint is, or would be, as packed files.
#pragma once

#include <functional>
#include <optional>

#include "bench/results.hpp"
#include "checkpoint/catalog.hpp"

namespace fst::bench {

/// Exact for a packed checkpoint. Of any other it packs a sample, whose size doesn't grow with the
/// checkpoint. A synthetic one holds random bits, which no model does, so bell-curve values of its types
/// stand in for them. Nothing if the checkpoint has no data.
std::optional<PackingSurvey> survey_packing(const Catalog& catalog, bool is_synthetic,
                                            const std::function<void()>& poll);

}  // namespace fst::bench
