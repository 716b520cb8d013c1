// What the threads of one load share.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "io/open_file.hpp"
#include "ops/spanning.hpp"
#include "pipeline/pipeline.hpp"
#include "pipeline/slot_pool.hpp"
#include "schedule/pieces.hpp"

namespace fst {

/// A device's memory beyond the tensors. See WorkspaceMap for the sizes.
struct Workspace {
  std::byte* lanes = nullptr;  ///< each slot's staging buffer and, when streaming, its output buffer
  Tally* tallies = nullptr;
  std::uint32_t* arrivals = nullptr;  ///< by window: the CRC of the bytes as they arrived
  std::byte* scratch = nullptr;
};

struct Job {
  const Catalog& catalog;
  const Layout& layout;
  const Schedule& schedule;
  const PipelineSettings& settings;
  const std::vector<std::shared_ptr<Device>>& devices;
  const WorkspaceMap map;
  FileTable& files;
  Sink* sink;
  SlotPool& pool;
  std::vector<std::byte*> arenas;     ///< by rank; empty when streaming
  std::vector<Workspace> workspaces;  ///< by device

  // Linear rectangles of the CRCs of what was read.
  using Sums = std::vector<std::atomic<std::uint32_t>>;
  Sums expected_by_output = Sums(layout.outputs.size());
  Sums read_by_source = Sums(catalog.tensors.size());
  std::vector<std::uint32_t> expected_arrivals =
      std::vector<std::uint32_t>(schedule.windows.size() * devices.size());

  std::atomic<std::uint64_t> bytes_read = 0;
  std::atomic<std::uint64_t> bytes_read_direct = 0;
  std::atomic<std::uint64_t> bytes_read_mapped = 0;
  std::atomic<std::uint64_t> bytes_sent = 0;
  std::atomic<bool> direct_refused = false;
  std::atomic<bool> had_one_copy = false;  ///< some bytes had nothing to be compared with

  [[nodiscard]] bool is_host() const { return devices.front()->is_host(); }

  /// On a GPU, a resident tensor is inspected whole once it is complete. Elsewhere each piece is, as it is
  /// written: it is still in the CPU's cache, or is about to be overwritten.
  [[nodiscard]] bool inspects_pieces() const { return settings.stream || is_host(); }

  /// Whether readers sum the whole window, because all of it is sent and checked as it arrives.
  [[nodiscard]] bool sums_window(const Window& window) const {
    return window.converts && !is_host() && map.pack_bytes == 0;
  }

  [[nodiscard]] bool is_copied(const Piece& piece) const {
    return piece.output && schedule.routes[*piece.output].copied;
  }

  /// Whether the place that a piece was read or uploaded to serves as its destination.
  [[nodiscard]] bool stays_where_read(const Slot& slot, const Piece& piece) const {
    return slot.in_place || (settings.stream && is_copied(piece) && piece.source.contiguous());
  }

  [[nodiscard]] std::byte* on_host(const Slot& slot, std::uint64_t file_offset) const {
    return slot.data + (file_offset - schedule.windows[slot.window].begin);
  }

  [[nodiscard]] std::byte* memory_of(std::uint32_t output) const {
    return arenas[schedule.routes[output].arena] + schedule.routes[output].offset;
  }
  [[nodiscard]] Tally* tally_of(std::uint32_t output) const {
    return workspaces[schedule.routes[output].device].tallies + schedule.routes[output].tally;
  }
};

/// The checksums and counts to take of bytes that have reached their destination.
class Inspection {
 public:
  explicit Inspection(const Job& job) : job_(job) {}

  /// Rows `unpadded` of an output lie at `data`, `pitch` apart.
  void add(std::uint32_t output, const Extent& unpadded, const std::byte* data, std::uint64_t pitch,
           bool checksum = true);

  /// Quantising makes numbers of infinities and of some NaNs, so those are counted in what the op reads.
  void add_input_of(const Op& op);

  /// Queues what was added, and forgets it.
  void submit(Queue& queue);

 private:
  const Job& job_;
  std::vector<Region> regions_;
  std::vector<Op> counts_;
};

}  // namespace fst
