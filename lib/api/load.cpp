// From a plan to a model.
#include <algorithm>

#include "api/state.hpp"
#include "devices/devices.hpp"
#include "ops/crc.hpp"
#include "save/saver.hpp"
#include "sys/fail.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"
#include "verify/checks.hpp"
#include "verify/download.hpp"
#include "verify/manifest.hpp"
#include "verify/sha256.hpp"

namespace fst {
namespace detail {

std::vector<Tensor> make_tensors(const std::shared_ptr<const PlanState>& plan, const Layout& layout,
                                 const Schedule& schedule, const Loaded* loaded,
                                 std::vector<Tensor> tensors) {
  // Each rank's tensors share one owner, of the rank's memory and of the plan that their names point into.
  struct Owner {
    std::shared_ptr<const PlanState> plan;
    std::shared_ptr<std::byte> arena;
  };
  const bool resident = loaded != nullptr && !loaded->arenas.empty();
  const bool summed = loaded != nullptr && plan->settings.checksums;
  std::vector<std::shared_ptr<Owner>> owners;
  owners.reserve(layout.ranks.size());
  for (std::size_t i = 0; i < layout.ranks.size(); ++i) {
    owners.push_back(std::make_shared<Owner>(plan, resident ? loaded->arenas[i] : nullptr));
  }
  tensors.resize(layout.outputs.size());
  std::uint64_t length = 0;
  std::uint32_t crc_of_zeros = 0;  // of that length, which neighbours tend to share
  for (std::size_t i = 0; i < layout.outputs.size(); ++i) {
    const Output& output = layout.outputs[i];
    const Route& route = schedule.routes[i];
    const auto& owner = owners[route.arena];
    if (summed && output.bytes != length) crc_of_zeros = crc_finish(0, length = output.bytes);
    tensors[i] = {output.name,
                  output.dtype,
                  output.shape,
                  output.rank,
                  plan->devices[route.device].id,
                  std::shared_ptr<std::byte>(owner, resident ? owner->arena.get() + route.offset : nullptr),
                  output.bytes,
                  output.row_stride,
                  summed ? std::optional(loaded->tallies[i].crc ^ crc_of_zeros) : std::nullopt};
  }
  return tensors;
}

Loader::Loader(std::shared_ptr<const PlanState> plan, Report& report) : plan_(std::move(plan)) {
  const Stopwatch clock;
  devices_ = open_devices(plan_->devices);
  report = plan_->report;
  report.dry_run = false;
  report.setup_seconds += clock.seconds();
  report.load_seconds = report.plan_seconds;
  report.total_seconds = report.setup_seconds + report.load_seconds;
  report.bytes_read = report.bytes_loaded = report.staging_host_bytes = report.staging_device_bytes = 0;
  pipeline_ = std::make_unique<Pipeline>(plan_->catalog(), devices_, plan_->settings);
}

std::vector<Tensor> Loader::run(const Layout& layout, const Schedule& schedule, Sink* sink, Report& report,
                                const OnProgress& on_progress) {
  const Stopwatch clock;
  const Options& options = plan_->options;
  std::vector<Tensor> tensors;
  const Loaded loaded = pipeline_->run(layout, schedule, sink, [&](const Progress& progress) {
    tensors.resize(layout.outputs.size());  // its page faults are best taken while this thread only waits
    if (on_progress) on_progress(progress);
  });
  tensors = make_tensors(plan_, layout, schedule, &loaded, std::move(tensors));
  const Evidence evidence{plan_->catalog(), layout, schedule, loaded, tensors, devices_};
  if (options.verify != Verify::off) check_arrival(evidence, arrivals_, report);
  for (std::size_t i = 0; i < report.ranks.size(); ++i)
    report.ranks[i].seconds = report.load_seconds + loaded.seconds_by_rank[i];
  report.load_seconds += clock.seconds();

  for (const Output& output : layout.outputs) report.bytes_loaded += output.bytes;
  report.bytes_read += loaded.bytes_read;
  report.bytes_read_direct += loaded.bytes_read_direct;
  report.bytes_read_mapped += loaded.bytes_read_mapped;
  report.bytes_sent += loaded.bytes_sent;
  report.staging_host_bytes = std::max(report.staging_host_bytes, loaded.staging_host_bytes);
  report.staging_device_bytes = std::max(report.staging_device_bytes, loaded.staging_device_bytes);
  if (loaded.direct_refused) {
    report.notes.emplace_back("The file system refuses direct reads (O_DIRECT), so the page cache is used.");
  }
  if (options.verify == Verify::full) check_against_reference(evidence, report, on_progress);
  check_values(evidence, options.check_finite, report);
  report.total_seconds += clock.seconds();
  return tensors;
}

}  // namespace detail

Model Plan::load(const OnProgress& on_progress) const {
  const Stopwatch clock;
  const Options& options = state_->options;
  const Layout& layout = state_->layout;
  // Whatever can be refused is refused before any data is read.
  const auto manifest =
      options.check.empty() ? std::nullopt : std::optional(read_manifest(options, state_->catalog(), layout));
  if (!options.write_manifest.empty()) check_manifest_target(options);
  const auto saver = options.save.empty() ? nullptr : make_saver(state_->catalog(), layout, options);

  auto model = std::make_shared<detail::ModelState>();
  Report& report = model->report;
  auto loader = std::make_unique<detail::Loader>(state_, report);
  model->tensors =
      loader->run(layout, state_->schedule, options.stream ? saver.get() : nullptr, report, on_progress);
  model->clean_up = std::async([done = std::move(loader)]() mutable { done.reset(); });
  const std::span<const Tensor> tensors = model->tensors;
  if (options.sha256) check_sha256(state_->catalog(), report, on_progress);
  if (manifest) report.checks.push_back(check_manifest(*manifest, tensors, layout, options));

  if (saver && !options.stream) {
    std::vector<Block> blocks;
    for (std::uint32_t i = 0; i < tensors.size(); ++i) append_blocks(layout, i, blocks);
    const auto write = [&](const Block& block, std::span<const std::byte> bytes) {
      saver->write({block.output, bytes.data(), 1, block.bytes, block.offset, block.bytes});
    };
    visit_blocks(layout, tensors, blocks, open_devices(state_->devices), write, "saving", on_progress);
  }
  if (saver) report.checks.push_back(saver->commit(tensors));
  if (!options.write_manifest.empty()) report.checks.push_back(write_manifest(tensors, layout, options));

  const double rate = report.gb_per_s().value_or(0);
  if (rate < options.min_gbps) {
    fail(Failure::too_slow,
         "{} loaded at {:.3g} GB/s ({} in {:.3f} s), below --min-gbps {}. fst-bench shows what holds this "
         "machine back.{}",
         printable(report.checkpoint), rate, format_bytes(report.bytes_loaded), report.load_seconds,
         options.min_gbps,
         report.checks.empty() ? "" : " All else was done: " + join(report.checks, "; ") + ".");
  }
  report.total_seconds = state_->report.total_seconds + clock.seconds();
  return Model(std::move(model));
}

const Report& Model::report() const { return state_->report; }

std::span<const Tensor> Model::tensors() const { return state_->tensors; }

const Tensor* Model::find(std::string_view name, std::optional<unsigned> rank) const {
  const std::lock_guard lock(state_->mutex);
  const unsigned wanted = rank.value_or(state_->report.ranks.front().rank);
  const auto [entry, is_new] = state_->by_rank.try_emplace(wanted);
  if (is_new) {
    for (const Tensor& tensor : std::ranges::equal_range(state_->tensors, wanted, {}, &Tensor::rank)) {
      entry->second.emplace(tensor.name, &tensor);
    }
  }
  const auto found = entry->second.find(name);
  return found == entry->second.end() ? nullptr : found->second;
}

const Tensor& Model::at(std::string_view name, std::optional<unsigned> rank) const {
  if (const Tensor* tensor = find(name, rank)) return *tensor;
  fail(Failure::usage, "{}: rank {} has no tensor {}. --list shows the names.",
       printable(report().checkpoint), rank.value_or(report().ranks.front().rank), quote(name));
}

Model load(const std::vector<std::string>& paths, const Options& options, const OnProgress& on_progress) {
  return Plan(Checkpoint(paths, options), options).load(on_progress);
}

}  // namespace fst
