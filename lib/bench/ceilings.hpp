// What storage, the page cache and the bus give alone. Every process of the group must call these; the first
// `processes` work at once, and the figure is their sum. Each takes a few seconds at most.
#pragma once

#include <span>
#include <vector>

#include "bench/process_group.hpp"
#include "bench/results.hpp"
#include "checkpoint/catalog.hpp"
#include "fst/system.hpp"

namespace fst::bench {

/// Reads the checkpoint's own files into buffers that nothing looks at: around the page cache for
/// Resource::storage, and from it for Resource::page_cache.
Ceiling measure_reads(const ProcessGroup& group, unsigned processes, Resource resource,
                      std::span<const SourceFile> files);

/// The ceiling of storage where only reads in order are fast (io/mount.hpp). One process a host reads.
Ceiling measure_streaming_mount(const ProcessGroup& group, unsigned processes,
                                std::span<const SourceFile> files);

/// The ceiling of storage for a URL: plain ranged requests into buffers that nothing looks at.
Ceiling measure_requests(const ProcessGroup& group, unsigned processes, const Catalog& catalog);

/// Copies pinned memory to each of this process's `devices`, all at once.
Ceiling measure_bus(const ProcessGroup& group, unsigned processes, const std::vector<DeviceInfo>& devices);

}  // namespace fst::bench
