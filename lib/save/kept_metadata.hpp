// What a save keeps of the source's __metadata__.
#pragma once

#include <map>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "plan/layout.hpp"

namespace fst {

/// The entries that every saved file gets. Those that are left out are named in `diagnostics`.
std::vector<MetadataEntry> kept_metadata(const Catalog& catalog, const Layout& layout,
                                         Diagnostics& diagnostics);

/// By rank, what fst-vllm-shard recorded of the order of its values. That holds while the ranks stay as they
/// are.
std::multimap<unsigned, MetadataEntry> kept_vllm_metadata(const Catalog& catalog, const Layout& layout,
                                                          const Options& options);

}  // namespace fst
