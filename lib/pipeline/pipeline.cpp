#include "pipeline/pipeline.hpp"

#include <algorithm>
#include <numeric>

#include "backends/host/host_backend.hpp"
#include "pipeline/worker.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/parallel.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

void append_zeroing(std::vector<Op>& ops, std::byte* start, const Extent& extent) {
  append_spanning(ops, {.dst = start + extent.offset, .conversion = Conversion::zero}, extent.rows,
                  extent.row_bytes, extent.pitch);
}

/// Where each device's workers run; empty for anywhere. They touch the slots first, which so land on the same
/// node. A node with too few of this process's CPUs would cost more than remote memory does.
std::vector<std::vector<unsigned>> cpus_by_device(std::span<const std::shared_ptr<Device>> devices,
                                                  unsigned threads) {
  std::vector<std::vector<unsigned>> cpus;
  for (const auto& device : devices) {
    cpus.push_back(cpus_near(device->info().pci_address));
    if (2 * cpus.back().size() * devices.size() < threads) cpus.back().clear();
  }
  return cpus;
}

/// The calling thread's share of a run: it prepares each device, and inspects tensors as they become
/// complete.
class Overseer {
 public:
  Overseer(Job& job, std::vector<Queue*> queues, Loaded& loaded)
      : job_(job),
        loaded_(loaded),
        queues_(std::move(queues)),
        inspections_(queues_.size(), Inspection(job)) {}

  /// Zeroes the sums, and whatever no rectangle will write.
  void clear() {
    std::vector<std::vector<Op>> ops(queues_.size());
    for (std::size_t device = 0; device < ops.size(); ++device) {
      append_zeroing(
          ops[device], reinterpret_cast<std::byte*>(job_.workspaces[device].tallies),
          {.row_bytes = job_.map.tally_bytes + job_.map.arrival_bytes + job_.schedule.peaks_bytes});
    }
    // Host memory comes zeroed, and a streamed tensor's zeros add nothing to its CRC.
    for (std::uint32_t i = 0; i < job_.layout.outputs.size() && !job_.inspects_pieces(); ++i) {
      const Output& output = job_.layout.outputs[i];
      std::uint64_t written = 0;
      for (const CopyRect& rect : job_.layout.rects_of(output)) written += rect.rows * rect.cols;
      if (output.row_stride == 0 && bytes_of(output.dtype, written) == output.bytes) continue;
      const Extent rows = in_memory(output, whole_extent(output));
      const std::uint64_t first = bytes_of(output.dtype, written) == output.bytes ? rows.row_bytes : 0;
      append_zeroing(ops[job_.schedule.routes[i].device], job_.memory_of(i),
                     {first, rows.rows, rows.pitch - first, rows.pitch});
    }
    for (std::size_t device = 0; device < ops.size(); ++device) queues_[device]->run(ops[device]);
    for (Queue* queue : queues_) queue->finish();
  }

  void inspect_completed() {
    if (steps_needed_.empty()) {  // made at the first call, when the workers are already running
      steps_needed_ = windows_to_complete(job_.layout, job_.schedule);
      loaded_.tallies.resize(steps_needed_.size());
      fetched_.resize(std::ranges::max(job_.schedule.tally_counts));
      order_.resize(job_.inspects_pieces() ? 0 : steps_needed_.size());
      std::iota(order_.begin(), order_.end(), 0);
      std::ranges::stable_sort(order_, {}, [&](std::uint32_t output) { return steps_needed_[output]; });
    }
    const std::uint32_t level = job_.pool.steps_complete();
    for (; inspected_ < order_.size() && steps_needed_[order_[inspected_]] <= level; ++inspected_) {
      const std::uint32_t i = order_[inspected_];
      const Output& output = job_.layout.outputs[i];
      const Extent whole = whole_extent(output);
      inspections_[job_.schedule.routes[i].device].add(i, whole, job_.memory_of(i),
                                                       in_memory(output, whole).pitch);
    }
    for (std::size_t device = 0; device < queues_.size(); ++device)
      inspections_[device].submit(*queues_[device]);
  }

  void collect() {
    inspect_completed();
    const std::size_t windows = job_.schedule.windows.size();
    std::vector<std::uint32_t> arrivals(windows);
    loaded_.seconds_by_rank.resize(job_.layout.ranks.size());
    for (std::size_t device = 0; device < queues_.size(); ++device) {
      fetch(device, std::span(fetched_).first(job_.schedule.tally_counts[device]),
            job_.workspaces[device].tallies);
      fetch(device, std::span(arrivals), job_.workspaces[device].arrivals);
      for (std::uint32_t window = 0; window < windows; ++window) {
        if (arrivals[window] != job_.expected_arrivals[(window * queues_.size()) + device])
          loaded_.damaged_steps.push_back(window);
      }
      for (std::size_t i = 0; i < steps_needed_.size(); ++i) {
        const Route& route = job_.schedule.routes[i];
        if (route.device != device) continue;
        loaded_.tallies[i] = fetched_[route.tally];
        double& seconds = loaded_.seconds_by_rank[route.arena];
        seconds = std::max(seconds, job_.pool.seconds_at(steps_needed_[i]));
      }
    }
  }

 private:
  template <class T>
  void fetch(std::size_t device, std::span<T> into, const T* from) {
    if (into.empty()) return;
    queues_[device]->download(std::as_writable_bytes(into).data(), reinterpret_cast<const std::byte*>(from),
                              into.size_bytes());
    queues_[device]->finish();
  }

  Job& job_;
  Loaded& loaded_;
  std::vector<Tally> fetched_;
  std::vector<Queue*> queues_;
  std::vector<Inspection> inspections_;
  std::vector<std::uint32_t> steps_needed_;
  std::vector<std::uint32_t> order_;
  std::size_t inspected_ = 0;
};

}  // namespace

WorkspaceMap::WorkspaceMap(const Layout& layout, const Schedule& schedule, const PipelineSettings& settings,
                           bool on_host)
    : slots(std::min<std::size_t>(settings.slots, schedule.windows.size())),
      // On the host a window is one read, which may then land in the tensors themselves.
      read_bytes(settings.gds != nullptr ? 0 : (on_host ? schedule.largest_read : settings.chunk_bytes)),
      window_bytes(settings.gds != nullptr ? 0 : schedule.largest_read),
      staging_bytes(on_host ? 0 : schedule.largest_read),
      output_bytes(settings.stream ? round_up(schedule.largest_piece, read_alignment) : 0),
      tally_bytes(round_up(std::ranges::max(schedule.tally_counts) * sizeof(Tally), tensor_alignment)),
      arrival_bytes(round_up(schedule.windows.size() * sizeof(std::uint32_t), tensor_alignment)),
      scratch_bytes(schedule.scratch_bytes) {
  if (!on_host && slots_gather(layout, schedule.tally_counts.size())) pack_bytes = window_bytes;
  if (!on_host && settings.saves) download_bytes = output_bytes;
  const std::uint64_t reads = slots * (read_bytes == 0 ? 1 : divide_up(window_bytes, read_bytes));
  threads = std::min<std::uint64_t>(settings.threads, reads);
  depth = std::min<std::uint64_t>(settings.depth, reads);
}

Pipeline::Pipeline(const Catalog& catalog, std::vector<std::shared_ptr<Device>> devices,
                   PipelineSettings settings)
    : catalog_(catalog),
      devices_(std::move(devices)),
      settings_(std::move(settings)),
      files_(catalog.files),
      device_kits_(devices_.size()) {}

void Pipeline::check_fit(const Schedule& schedule, const WorkspaceMap& map) const {
  for (const auto& device : devices_) {
    const auto is_this = [&](std::size_t other) { return devices_[other]->info().id == device->info().id; };
    std::uint64_t needed = device->is_host() ? map.host_bytes() : 0;
    for (std::size_t other = 0; other < devices_.size(); ++other) {
      if (is_this(other))
        needed += map.device_bytes() - std::min(map.device_bytes(), device_kits_[other].workspace_bytes);
    }
    for (std::size_t arena = 0; arena < schedule.arena_bytes.size() && !settings_.stream; ++arena) {
      if (is_this(schedule.device_of_arena[arena])) needed += schedule.arena_bytes[arena];
    }
    const std::uint64_t free = device->free_bytes();
    if (needed <= free) continue;
    fail(
        Failure::system,
        "{} does not fit on {}: it needs {} ({} bytes), and {} ({} bytes) are free. Spread it with --tp over "
        "more devices, shrink it with --dtype or --quantize, or check it without keeping it with --stream.",
        printable(catalog_.label), name_of(device->info().id), format_bytes(needed), needed,
        format_bytes(free), free);
  }
}

void Pipeline::equip(const WorkspaceMap& map) {
  slots_.resize(std::max<std::size_t>(slots_.size(), map.slots));
  for (unsigned i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    slot.index = i;
    if (i < map.slots && slot.memory_bytes < map.slot_bytes()) {
      slot.pinned.reset();
      slot.memory = map_host_memory(map.slot_bytes());
      slot.memory_bytes = map.slot_bytes();
    }
    slot.gds_buffers.assign(devices_.size(), nullptr);
    while (slot.queues.size() < devices_.size())
      slot.queues.push_back(devices_[slot.queues.size()]->make_queue());
  }
  for (std::size_t device = 0; device < devices_.size(); ++device) {
    DeviceKit& kit = device_kits_[device];
    if (!kit.queue) kit.queue = devices_[device]->make_queue();
    if (kit.workspace && kit.workspace_bytes >= map.device_bytes()) continue;
    kit.workspace.reset();
    kit.workspace_bytes = round_up(map.device_bytes(), MiB);
    kit.workspace = devices_[device]->allocate(kit.workspace_bytes);
  }
}

Loaded Pipeline::run(const Layout& layout, const Schedule& schedule, Sink* sink,
                     const OnProgress& on_progress) {
  const WorkspaceMap map(layout, schedule, settings_, devices_.front()->is_host());
  check_fit(schedule, map);
  equip(map);
  Loaded loaded;
  for (std::size_t arena = 0; arena < schedule.arena_bytes.size() && !settings_.stream; ++arena) {
    loaded.arenas.push_back(devices_[schedule.device_of_arena[arena]]->allocate(schedule.arena_bytes[arena]));
  }

  SlotPool pool(schedule, std::span(slots_).first(map.slots), map.read_bytes);
  Job job{catalog_, layout, schedule, settings_, devices_, map, files_, sink, pool};
  for (const auto& arena : loaded.arenas) job.arenas.push_back(arena.get());
  std::vector<Queue*> queues;
  for (const DeviceKit& kit : device_kits_) {
    std::byte* sums = kit.workspace.get() + (map.slots * map.lane_bytes());
    job.workspaces.push_back({kit.workspace.get(), reinterpret_cast<Tally*>(sums),
                              reinterpret_cast<std::uint32_t*>(sums + map.tally_bytes),
                              sums + map.tally_bytes + map.arrival_bytes});
    queues.push_back(kit.queue.get());
  }
  const auto cpus = cpus_by_device(devices_, map.threads);
  try {
    Overseer overseer(job, std::move(queues), loaded);
    overseer.clear();
    parallel_for(
        map.threads, map.threads,
        [&](std::size_t i, const std::stop_token& stop) {
          run_on(cpus[i % cpus.size()]);
          run_worker(job, stop);
        },
        [&] {
          overseer.inspect_completed();
          if (on_progress) on_progress({"loading", pool.bytes_done(), schedule.bytes_to_read});
        });
    overseer.collect();
  } catch (...) {
    // Destroying a queue waits for its work, which must end before the arenas are freed.
    slots_.clear();
    for (DeviceKit& kit : device_kits_) kit.queue.reset();
    throw;
  }
  files_.check_unchanged();
  if (on_progress) on_progress({"loading", schedule.bytes_to_read, schedule.bytes_to_read});

  loaded.expected_by_output.assign(job.expected_by_output.begin(), job.expected_by_output.end());
  loaded.read_by_source.assign(job.read_by_source.begin(), job.read_by_source.end());
  loaded.read_on_host = settings_.gds == nullptr;
  loaded.had_one_copy = job.had_one_copy;
  loaded.direct_refused = job.direct_refused;
  loaded.bytes_read = job.bytes_read;
  loaded.bytes_read_direct = job.bytes_read_direct;
  loaded.bytes_read_mapped = job.bytes_read_mapped;
  loaded.bytes_sent = job.bytes_sent;
  loaded.staging_host_bytes = map.host_bytes();
  loaded.staging_device_bytes = map.device_bytes();
  return loaded;
}

}  // namespace fst
