// Release 0.1 recorded no origins in the ranks that it saved, but it did record a digest of the source's
// shapes.
#pragma once

#include "checkpoint/catalog.hpp"

namespace fst {

/// A copy of the catalog with its origins filled in. They count as known only if the inferred whole shapes
/// have the recorded digest, and 0.1's rules cut them into the saved ones. Otherwise it throws Error (usage).
Catalog with_inferred_origins(const Catalog& saved, const Json& config, const Json& user_rules,
                              const Options& options);

}  // namespace fst
