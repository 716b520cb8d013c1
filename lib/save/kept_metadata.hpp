// What a save keeps of the source's __metadata__.
#pragma once

#include <vector>

#include "checkpoint/catalog.hpp"
#include "plan/layout.hpp"

namespace fst {

/// The entries that every saved file gets. Those that are left out are named in `diagnostics`.
std::vector<MetadataEntry> kept_metadata(const Catalog& catalog, const Layout& layout,
                                         Diagnostics& diagnostics);

}  // namespace fst
