#include "api/tuning.hpp"

#include <algorithm>

#include "devices/devices.hpp"
#include "schedule/scratch.hpp"
#include "sys/copy.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst::detail {
namespace {

constexpr std::uint64_t memory_beyond_tensors = 256 * MiB;  ///< pinned, and on each device

/// Starting cuFile needs a GPU context, and is rectangle of the runtime's start-up.
DeviceReader& start_gds(PlanState& plan) {
  const Stopwatch clock;
  open_devices(plan.devices);
  DeviceReader& gds = open_gds(plan.devices.front().id.kind);
  plan.report.setup_seconds += clock.seconds();
  return gds;
}

/// GDS, if it is certain to be the real thing for this checkpoint.
DeviceReader* native_gds(PlanState& plan, FileTable& files) {
  if (plan.devices.size() > 1 || plan.devices.front().id.kind != DeviceKind::cuda || !gds_driver_is_loaded())
    return nullptr;
  try {
    DeviceReader& gds = start_gds(plan);
    if (gds.is_native() != true) return nullptr;
    for (std::uint32_t i = 0; i < plan.catalog().files.size(); ++i) {
      const auto file = files.open(i);
      gds.register_file(file, file->direct_descriptor());
    }
    return &gds;
  } catch (const Error&) {
    return nullptr;
  }
}

Io choose_engine(PlanState& plan, FileTable& files, bool cold) {
  const Options& options = plan.options;
  if (options.io == Io::mmap && options.direct == Direct::on) {
    fail(Failure::usage,
         "--io mmap always reads through the page cache: drop --direct on, or choose another engine.");
  }
  if (options.io == Io::gds) plan.settings.gds = &start_gds(plan);
  if (options.io == Io::automatic && cold && options.direct != Direct::off)
    plan.settings.gds = native_gds(plan, files);
  if (plan.settings.gds != nullptr) return Io::gds;
  if (options.io != Io::automatic && options.io != Io::uring) return options.io;

  const std::string reason = why_no_uring();
  if (reason.empty()) return Io::uring;
  if (options.io == Io::uring) fail(Failure::unavailable, "{}. Use --io auto or --io pread.", reason);
  plan.report.notes.push_back(reason + ", so pread is used.");
  return Io::pread;
}

/// A warm load is bound by CPU copies, of which 16 fill one GPU's bus. A cold one is bound by the disk, which
/// wants many reads in flight: from more threads, where each can have only one.
unsigned default_threads(const PlanState& plan, Io io, bool cold) {
  constexpr unsigned plenty = 16;
  const unsigned threads = std::min(usable_cpus(), plan.devices.size() > 1 ? 2 * plenty : plenty);
  return io == Io::gds || (cold && io == Io::pread) ? std::max(threads, plenty) : threads;
}

bool holds_weights(const Options& options) { return options.quantize && options.scale == Scale::tensor; }

/// Beyond those being filled, a few slots keep the bus busy; more would outgrow the L3 cache and be slow to
/// pin. The host has no bus, but its cold reads start before the last ones are summed.
unsigned spare_slots(const PlanState& plan, bool cold) {
  if (plan.devices.front().id.kind == DeviceKind::cpu) return cold ? 4 : 0;
  if (plan.devices.size() > 1) return 8;
  // One thread gathers a rank's columns, which keeps the slot longer. A cold load needs the memory for reads.
  const bool cuts_one_rank = !plan.layout.has_all_ranks() && plan.catalog().saved_tp == 0;
  return (cuts_one_rank && !cold) || holds_weights(plan.options) ? 6 : 4;
}

/// Sizes reads and slots so as to keep up to `in_flight` bytes at a disk, and gives the memory that they
/// take. Below 64 MiB, reads and slots shrink with it.
std::uint64_t size_slots(PlanState& plan, Io io, bool cold, std::uint64_t in_flight) {
  const std::uint64_t shrink = divide_up(64 * MiB, in_flight);
  const Options& options = plan.options;
  PipelineSettings& settings = plan.settings;
  const bool on_host = plan.devices.front().id.kind == DeviceKind::cpu;

  // A cached read should fit a core's L2 cache, for the CRC. A disk likes larger ones, and many: one that
  // finishes them in batches pauses after each.
  const std::uint64_t chunk = options.chunk_size != 0 ? options.chunk_size : (cold ? 4 * MiB : MiB) / shrink;
  const std::uint64_t deep = std::clamp<std::uint64_t>(in_flight / (settings.threads * chunk), 1, 64);
  settings.chunk_bytes = chunk;
  settings.depth = options.queue_depth != 0 ? options.queue_depth : (cold && io == Io::uring ? deep : 1);

  // A copy costs about 3 microseconds beyond its bytes, so it takes 8 MiB to reach 98% of PCIe 5.
  const std::uint64_t window = on_host ? chunk : std::clamp(8 * MiB / shrink, chunk, 16 * chunk);
  const std::uint64_t filling =
      divide_up(settings.threads * (io == Io::gds ? window : settings.depth * chunk), window);
  settings.slots = filling + spare_slots(plan, cold);
  plan.limits.window_bytes = window;
  plan.limits.scratch_window_bytes = on_host || options.stream ? window : 4 * window;

  // A slot may need as much again for gathering, and when streaming four times as much for widened results.
  const bool gathers = !on_host && slots_gather(plan.layout, plan.devices.size());
  const bool widens = options.dtype || options.dequantize;
  const std::uint64_t results = options.stream ? (widens ? 4 : 1) : 0;
  const std::uint64_t slot_bytes = settings.slots * (window + (256 * KiB));
  const std::uint64_t on_device = (slot_bytes * (1 + results)) + (8 * MiB);
  plan.limits.scratch_slack_bytes = memory_beyond_tensors - std::min(memory_beyond_tensors, on_device);
  const std::uint64_t for_holds = holds_weights(options) ? least_scratch_slack(plan.limits) : 0;
  return on_device + std::max(gathers ? slot_bytes : 0, for_holds);
}

/// How cached bytes reach a slot. A mapping is unmapped after each window, which interrupts every thread. On
/// the host windows are small, so many threads read instead, unless one rank's many short rows would take a
/// system call each.
void choose_copying(PlanState& plan) {
  PipelineSettings& settings = plan.settings;
  const bool on_host = plan.devices.front().id.kind == DeviceKind::cpu;
  const bool few_threads = settings.threads <= most_threads_past_cache;
  if (plan.options.io == Io::mmap) settings.mapping = Mapping::always;
  if (plan.options.io == Io::automatic && (!on_host || few_threads || !plan.layout.has_all_ranks()))
    settings.mapping = Mapping::where_cached;
  settings.copies_past_cache = few_threads && !on_host;
}

}  // namespace

void tune(PlanState& plan) {
  const Options& options = plan.options;
  PipelineSettings& settings = plan.settings;
  FileTable files(plan.catalog().files);
  const bool cold = options.direct == Direct::on || files.looks_cold();
  const Io io = choose_engine(plan, files, cold);

  settings.threads = options.threads != 0 ? options.threads : default_threads(plan, io, cold);
  std::uint64_t in_flight = 128 * MiB;
  while (size_slots(plan, io, cold, in_flight) > memory_beyond_tensors && in_flight > 4 * MiB) in_flight /= 2;

  settings.direct = io == Io::mmap ? Direct::off : options.direct;
  settings.checksums = options.verify != Verify::off;
  settings.check_finite = options.check_finite;
  settings.stream = options.stream;
  settings.saves = options.stream && !options.save.empty();
  choose_copying(plan);
  settings.make_reader = [io](unsigned reads) { return make_reader(io, reads); };

  plan.report.io = io;
  plan.report.direct = options.direct;
  plan.report.chunk_size = settings.chunk_bytes;
  if (io == Io::gds) plan.report.gds_native = settings.gds->is_native();
}

}  // namespace fst::detail
