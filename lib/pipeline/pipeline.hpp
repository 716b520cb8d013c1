// Runs a schedule: readers fill slots, and back ends empty them into the tensors.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "backends/backend.hpp"
#include "fst/progress.hpp"
#include "io/gds.hpp"
#include "io/reader.hpp"
#include "pipeline/sink.hpp"
#include "pipeline/slot_pool.hpp"
#include "schedule/schedule.hpp"

namespace fst {

/// Which reads through the page cache are copies from a mapping, rather than a Reader's.
enum class Mapping : std::uint8_t { never, where_cached, always };

struct PipelineSettings {
  unsigned threads = 1;
  unsigned depth = 1;  ///< reads in flight a thread
  unsigned slots = 1;
  std::uint64_t chunk_bytes = MiB;  ///< of one read
  Direct direct = Direct::automatic;
  Mapping mapping = Mapping::never;
  bool copies_past_cache = false;  ///< from a mapping
  bool checksums = true;
  bool check_finite = false;
  bool stream = false;
  bool saves = false;  ///< a streamed load hands its bytes to a sink
  std::function<std::unique_ptr<Reader>(unsigned depth)> make_reader;
  DeviceReader* gds = nullptr;  ///< if set, it reads instead
};

/// Whether a GPU keeps only some of a window's bytes, which are then gathered before they cross the bus.
inline bool slots_gather(const Layout& layout, std::size_t devices) {
  return devices > 1 || !layout.has_all_ranks();
}

/// The sizes of a load's buffers.
struct WorkspaceMap {
  WorkspaceMap(const Layout& layout, const Schedule& schedule, const PipelineSettings& settings,
               bool on_host);

  unsigned threads = 0;  ///< these three are no larger than the work needs
  unsigned depth = 0;
  unsigned slots = 0;
  std::uint64_t read_bytes = 0;  ///< 0 where the host reads nothing

  // Each slot's, on the host.
  std::uint64_t window_bytes = 0;
  std::uint64_t pack_bytes = 0;      ///< for gathering the bytes that one device keeps
  std::uint64_t download_bytes = 0;  ///< for streaming from a GPU to a sink

  // Each slot's, on each device.
  std::uint64_t staging_bytes = 0;
  std::uint64_t output_bytes = 0;  ///< for streaming

  // Each device's.
  std::uint64_t tally_bytes = 0;
  std::uint64_t arrival_bytes = 0;
  std::uint64_t scratch_bytes = 0;

  [[nodiscard]] std::uint64_t lane_bytes() const { return staging_bytes + output_bytes; }
  [[nodiscard]] std::uint64_t slot_bytes() const { return window_bytes + pack_bytes + download_bytes; }
  [[nodiscard]] std::uint64_t host_bytes() const { return slots * slot_bytes(); }
  [[nodiscard]] std::uint64_t device_bytes() const {
    return (slots * lane_bytes()) + tally_bytes + arrival_bytes + scratch_bytes;
  }
};

/// What a run leaves. Nothing in it has been judged yet: see verify/checks.hpp.
struct Loaded {
  std::vector<std::shared_ptr<std::byte>> arenas;  ///< by rank; empty when streaming
  std::vector<Tally> tallies;                      ///< by output
  std::vector<std::uint32_t> expected_by_output;  ///< linear CRCs of what was read, for Route::copied outputs
  std::vector<std::uint32_t> read_by_source;      ///< the same, for converted sources with a stored CRC
  std::vector<std::uint32_t> damaged_steps;       ///< those whose bytes changed on the way to a device
  std::vector<double> seconds_by_rank;
  bool read_on_host = true;
  bool had_one_copy = false;
  bool direct_refused = false;
  std::uint64_t bytes_read = 0;
  std::uint64_t bytes_read_direct = 0;
  std::uint64_t bytes_read_mapped = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t staging_host_bytes = 0;
  std::uint64_t staging_device_bytes = 0;
};

/// Keeps its pinned memory and queues from one run to the next.
class Pipeline {
 public:
  Pipeline(const Catalog& catalog, std::vector<std::shared_ptr<Device>> devices, PipelineSettings settings);

  /// Refuses what won't fit before reading anything. `sink` is for streaming with PipelineSettings::saves.
  Loaded run(const Layout& layout, const Schedule& schedule, Sink* sink, const OnProgress& on_progress);

 private:
  struct DeviceKit {
    std::shared_ptr<std::byte> workspace;
    std::uint64_t workspace_bytes = 0;
    std::unique_ptr<Queue> queue;
  };

  void check_fit(const Schedule& schedule, const WorkspaceMap& map) const;
  void equip(const WorkspaceMap& map);

  const Catalog& catalog_;
  std::vector<std::shared_ptr<Device>> devices_;
  PipelineSettings settings_;
  FileTable files_;
  std::vector<DeviceKit> device_kits_;
  std::vector<Slot> slots_;
};

}  // namespace fst
