// Reads of local files into host memory. Each read chooses for itself between the disk, the page cache and a
// mapping, so a checkpoint that is partly cached needs no special care.
#pragma once

#include <functional>
#include <memory>

#include "io/block_queue.hpp"
#include "io/open_file.hpp"
#include "io/source.hpp"

namespace fst {

struct LocalEngine {
  Io io = Io::pread;  ///< uring, pread or mmap
  Direct direct = Direct::automatic;
  bool may_map = false;  ///< cached ranges may be copied from a mapping, where that is faster than `io`
  std::function<std::unique_ptr<BlockQueue>(unsigned depth)> make_queue;
  bool may_lose_queue = false;  ///< a thread that can't make its queue uses pread
  DescriptorBudget descriptors;
  Diagnostics diagnostics;          ///< on how the engine was chosen
  bool reads_in_order = false;      ///< for those files that are on a streaming mount (io/mount.hpp)
  bool on_streaming_mount = false;  ///< some of the files are
};

std::unique_ptr<Fetcher> make_local_fetcher(std::unique_ptr<FileTable> files, LocalEngine engine);

/// A cached read should fit a core's L2 cache, for the CRC that follows it. A disk likes larger ones.
constexpr std::uint64_t best_local_read_bytes(bool cold) { return cold ? 4 * MiB : MiB; }

}  // namespace fst
