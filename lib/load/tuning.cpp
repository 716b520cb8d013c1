#include "load/tuning.hpp"

#include <algorithm>

#include "schedule/scratch.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::uint64_t memory_beyond_tensors = 256 * MiB;  ///< pinned, and on each device

bool keeps_weights_in_scratch(const Options& options) {
  return options.quantize && options.scale == Scale::tensor;
}

}  // namespace

/// A warm load is bound by CPU copies, of which 16 fill one GPU's bus. A cold one is bound by the disk, which
/// wants many reads in flight: from more threads, where each can have only one.
unsigned Tuner::default_threads(const FetchTraits& traits) const {
  constexpr unsigned plenty = 16;
  const unsigned own_cpus = divide_up(cpus_, traits.processes);
  const unsigned threads = std::min(own_cpus, setup_.devices.size() > 1 ? 2 * plenty : plenty);
  if (traits.lands_on_device) return std::max(threads, plenty);
  if (!traits.cold || (traits.io != Io::pread && !traits.shares)) return threads;
  // Processes that share their reads fill the disk's queue together, and more threads only wait for each
  // other.
  const unsigned own_reads = traits.shares ? divide_up(2 * plenty, traits.processes) : plenty;
  return std::max(threads, std::min(own_reads, plenty));
}

/// Beyond those being filled, a few slots keep a bus busy; more would outgrow the L3 cache and be slow to
/// pin. The host has no bus, but its cold reads start before the last ones are summed.
unsigned Tuner::spare_slots(const Tuning& tuning) const {
  if (tuning.settings.path == Path::host) return tuning.traits.cold ? 4 : 0;
  return keeps_weights_in_scratch(setup_.options) ? 6 : 4;
}

/// Sizes reads and slots so as to keep up to `in_flight` bytes at a disk, and gives the memory that they
/// take. Below 64 MiB, reads and slots shrink with it.
std::uint64_t Tuner::size_slots(const Layout& layout, std::uint64_t in_flight, Tuning& tuning) const {
  const std::uint64_t shrink = divide_up(64 * MiB, in_flight);
  const Options& options = setup_.options;
  auto& [traits, settings, limits] = tuning;
  const bool on_host = settings.path == Path::host;

  // A disk likes many reads at once: one that finishes them in batches pauses after each.
  const std::uint64_t chunk = options.chunk_size != 0 ? options.chunk_size : traits.best_read_bytes / shrink;
  const std::uint64_t deep = traits.descriptors.depth_within(
      std::clamp<std::uint64_t>(in_flight / (settings.threads * chunk), 1, 64), settings.threads);
  settings.chunk_bytes = chunk;
  settings.depth =
      options.queue_depth != 0 ? options.queue_depth : (traits.cold && traits.queues_reads ? deep : 1);

  // A copy costs about 3 microseconds beyond its bytes, so it takes 8 MiB to reach 98% of PCIe 5, and 4 MiB
  // to reach 96%. Several buses take more than the CPUs can give them, and share the pinned memory.
  const std::uint64_t devices = setup_.devices.size();
  const std::uint64_t copy_bytes = devices > 2 ? 4 * MiB : 8 * MiB;
  const std::uint64_t window = on_host ? chunk : std::clamp(copy_bytes / shrink, chunk, 16 * chunk);
  limits.gathers = needs_gathering(settings.path, layout, devices);
  const std::uint64_t being_read =
      settings.threads * (traits.lands_on_device ? window : settings.depth * chunk);
  settings.slots = divide_up(being_read, window * (limits.gathers ? devices : 1)) + spare_slots(tuning);
  limits.window_bytes = window;
  limits.scratch_window_bytes = on_host || options.stream ? window : 4 * window;

  // When streaming, a slot may need four times as much again for widened results.
  const bool widens = options.dtype || options.dequantize;
  const std::uint64_t results = options.stream ? (widens ? 4 : 1) : 0;
  const std::uint64_t slot_bytes = settings.slots * (window + (256 * KiB));
  const std::uint64_t on_device = (slot_bytes * (1 + results)) + (8 * MiB);
  // Left at 0 where it is of no use, so that the plan's schedule serves however many threads the run gets.
  if (options.dequantize || options.quantize)
    limits.scratch_slack_bytes = memory_beyond_tensors - std::min(memory_beyond_tensors, on_device);
  const std::uint64_t for_ring = keeps_weights_in_scratch(options) ? least_scratch_slack(limits) : 0;
  const std::uint64_t downloads = options.stream && !options.save.empty() ? results : 0;
  const std::uint64_t pinned = settings.path == Path::bus ? devices * slot_bytes * (1 + downloads) : 0;
  const std::uint64_t read_buffers = limits.gathers ? being_read + (settings.threads * chunk) : 0;
  return std::max(on_device + for_ring, pinned + read_buffers);
}

Tuning Tuner::tune(const Layout& layout, const FetchTraits& traits) const {
  const Options& options = setup_.options;
  const bool on_host = setup_.devices.front().id.kind == DeviceKind::cpu;
  Tuning tuning{
      traits,
      {.path = on_host ? Path::host : (traits.lands_on_device ? Path::direct : Path::bus),
       .threads = options.threads != 0 ? options.threads
                                       : traits.descriptors.threads_within(default_threads(traits),
                                                                           std::max(options.queue_depth, 1U)),
       .checksums = options.verify != Verify::off,
       .check_finite = options.check_finite}};
  std::uint64_t in_flight = 128 * MiB;
  while (size_slots(layout, in_flight, tuning) > memory_beyond_tensors && in_flight > 4 * MiB) in_flight /= 2;
  return tuning;
}

std::string Tuner::explain(const Tuning& tuning) const {
  const Options& options = setup_.options;
  const PipelineSettings& settings = tuning.settings;
  const std::string_view limit = tuning.traits.cold ? "the disk" : "the page cache";
  const auto because = [](bool asked, const std::string& otherwise) {
    return asked ? "as asked" : "for " + otherwise;
  };
  const unsigned processes = tuning.traits.processes;
  const std::string among = processes > 1 ? fmt::format(" among {} processes", processes) : "";
  const bool lacks_descriptors = settings.threads < default_threads(tuning.traits);
  return fmt::format(
      "the files {}, so {} is the source: {} ({}), reads of {} ({}), {} in flight for each thread ({}), "
      "and up to {} of {}",
      options.direct == Direct::on ? "are read directly" : (tuning.traits.cold ? "look cold" : "look cached"),
      limit, format_count(settings.threads, "thread"),
      because(options.threads != 0,
              lacks_descriptors ? "a low ulimit -n" : format_count(cpus_, "usable CPU") + among),
      format_bytes(settings.chunk_bytes), because(options.chunk_size != 0, std::string(limit)),
      settings.depth, because(options.queue_depth != 0, std::string(limit)),
      format_count(settings.slots, "slot"), format_bytes(tuning.limits.window_bytes));
}

void describe_run(const Tuning& tuning, const RunSizes& sizes, Report& report) {
  report.io = tuning.traits.io;
  report.gds_native = tuning.traits.gds_native;
  report.processes = std::max(report.processes, tuning.traits.processes);
  report.chunk_size = std::max(report.chunk_size, tuning.settings.chunk_bytes);
  report.threads = std::max(report.threads, sizes.threads);
  report.queue_depth = std::max(report.queue_depth, sizes.depth);
  report.staging_host_bytes = std::max(report.staging_host_bytes, sizes.host_bytes());
  report.staging_device_bytes = std::max(report.staging_device_bytes, sizes.device_bytes());
}

}  // namespace fst
