#include "api/tuning.hpp"

#include <algorithm>

#include "pipeline/devices.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst::detail {
namespace {

constexpr std::uint64_t memory_beyond_tensors = 256 * MiB;  ///< pinned, and on each device

/// Starting cuFile needs a GPU context, and is part of the runtime's start-up.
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

void size_buffers(PlanState& plan, Io io, bool cold) {
  const Options& options = plan.options;
  PipelineSettings& settings = plan.settings;
  const bool on_host = plan.devices.front().id.kind == DeviceKind::cpu;
  const bool several = plan.devices.size() > 1;
  const auto X = [](const char* n, std::uint64_t d) {
    return parse_unsigned(environment(n).value_or("")).value_or(d);
  };

  // A warm load is bound by CPU copies, of which 16 fill one GPU's bus. A cold one is bound by the disk,
  // which wants many reads in flight: from more threads, where each can have only one.
  constexpr unsigned threads_for_a_bus = 16;
  constexpr unsigned reads_for_a_disk = 32;
  unsigned threads = std::min(usable_cpus(), several ? 2 * threads_for_a_bus : threads_for_a_bus);
  if (io == Io::gds || (cold && io == Io::pread)) threads = std::max(threads, reads_for_a_disk / 2);
  settings.threads = options.threads != 0 ? options.threads : threads;
  const bool deep = cold && io == Io::uring;
  settings.depth = options.queue_depth != 0 ? options.queue_depth
                                            : (deep ? divide_up(2 * reads_for_a_disk, settings.threads) : 1);

  // A read should fit a core's L2 cache, for the CRC. A copy costs about 3 microseconds beyond its bytes, so
  // it takes 8 MiB to reach 98% of PCIe 5. And all slots together should fit the L3 cache, and be quick to
  // pin.
  settings.chunk_bytes = options.chunk_size != 0 ? options.chunk_size : MiB;
  std::uint64_t window =
      on_host ? settings.chunk_bytes
              : std::clamp(X("X_WIN", 8) * MiB, settings.chunk_bytes, 16 * settings.chunk_bytes);
  const std::uint64_t in_flight =
      std::uint64_t{settings.threads} * (io == Io::gds ? window : settings.depth * settings.chunk_bytes);
  const auto slots_for = [&](std::uint64_t bytes) {
    return X(
        "X_SLOTS",
        divide_up(in_flight, bytes) +
            (on_host ? 0 : (several ? 8 : (options.quantize && options.scale == Scale::tensor ? 6 : 4))));
  };
  // A slot may need as much again for gathering, and when streaming four times as much for its results.
  const std::uint64_t room =
      (plan.layout.ranks.size() < plan.layout.tp || several ? 2 : 1) + (options.stream ? 4 : 0);
  const auto fits = [&](std::uint64_t bytes) {
    return slots_for(bytes) * room * (bytes + (256 * KiB)) <= memory_beyond_tensors - (32 * MiB);
  };
  while (window >= 2 * settings.chunk_bytes && !fits(window))
    window = round_down(window / 2, settings.chunk_bytes);
  settings.slots = slots_for(window);
  while (options.queue_depth == 0 && settings.slots > settings.threads &&
         settings.slots * room * window > memory_beyond_tensors - (32 * MiB))
    --settings.slots;

  plan.limits.window_bytes = window;
  plan.limits.hold_window_bytes = on_host || options.stream ? window : X("X_HOLD", 4) * window;
  const std::uint64_t spoken_for = (settings.slots * window * (options.stream ? 2 : 1)) + (8 * MiB);
  plan.limits.hold_slack_bytes = memory_beyond_tensors - std::min(memory_beyond_tensors, spoken_for);
}

}  // namespace

void tune(PlanState& plan) {
  const Options& options = plan.options;
  PipelineSettings& settings = plan.settings;
  FileTable files(plan.catalog().files);
  const bool cold = options.direct == Direct::on || files.looks_cold();
  const Io io = choose_engine(plan, files, cold);

  size_buffers(plan, io, cold);

  settings.direct = io == Io::mmap ? Direct::off : options.direct;
  settings.checksums = options.verify != Verify::off;
  settings.check_finite = options.check_finite;
  settings.stream = options.stream;
  settings.saves = options.stream && !options.save.empty();
  settings.make_reader = [io](unsigned reads) { return make_reader(io, reads); };

  plan.report.io = io;
  plan.report.direct = options.direct;
  plan.report.chunk_size = settings.chunk_bytes;
  if (io == Io::gds) plan.report.gds_native = settings.gds->is_native();
}

}  // namespace fst::detail
