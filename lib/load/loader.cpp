#include "load/loader.hpp"

#include "devices/devices.hpp"
#include "ops/crc.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// The tensors of one buffer share one owner, of that memory and of what their names point into.
void attach_memory(const std::shared_ptr<const LoadSetup>& setup, const Destination& destination,
                   std::span<Tensor> tensors) {
  using Owner = std::pair<std::shared_ptr<const LoadSetup>, std::shared_ptr<void>>;
  std::vector<std::shared_ptr<const void>> owners;
  owners.reserve(destination.buffers().size());
  for (const Buffer& buffer : destination.buffers())
    owners.push_back(buffer.owner ? std::make_shared<Owner>(setup, buffer.owner)
                                  : std::shared_ptr<const void>(setup));
  for (std::uint32_t i = 0; i < tensors.size(); ++i)
    tensors[i].data = {owners[destination.placement_of(i).buffer], destination.address_of(i)};
}

void attach_checksums(const Audit& audit, std::span<Tensor> tensors) {
  std::uint64_t length = 0;
  std::uint32_t crc_of_zeros = 0;  // of that length, which neighbours tend to share
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].bytes != length) crc_of_zeros = crc_finish(0, length = tensors[i].bytes);
    tensors[i].crc32 = audit.tallies[i].crc ^ crc_of_zeros;
  }
}

std::vector<FileRange> ranges_to_read(const Schedule& schedule) {
  std::vector<FileRange> ranges;
  ranges.reserve(schedule.stretches.size());
  for (const Window& window : schedule.windows) {
    for (const Range stretch : schedule.stretches_of(window)) ranges.push_back({window.file, stretch});
  }
  return ranges;
}

}  // namespace

std::vector<Tensor> describe_tensors(const std::shared_ptr<const LoadSetup>& setup, const Layout& layout,
                                     const Schedule& schedule) {
  std::vector<Tensor> tensors(layout.outputs.size());
  for (std::size_t i = 0; i < layout.outputs.size(); ++i) {
    const Output& output = layout.outputs[i];
    tensors[i] = {output.name,
                  output.dtype,
                  output.shape,
                  output.rank,
                  setup->devices[schedule.routes[i].device].id,
                  std::shared_ptr<std::byte>(setup, nullptr),
                  output.bytes,
                  output.row_stride};
  }
  return tensors;
}

OnProgress cancel_on(const std::stop_token& stop) {
  return [stop](const Progress&) {
    if (stop.stop_requested()) throw Error(Failure::system, "the load was cancelled");
  };
}

Loader::Loader(std::shared_ptr<const LoadSetup> setup, Report report)
    : setup_(std::move(setup)),
      report_(std::move(report)),
      tuner_(*setup_),
      checks_(setup_->options.verify, setup_->options.check_finite) {
  const Catalog& catalog = *setup_->catalog;
  const Stopwatch clock;
  // Before the devices, which take long enough to open that ranks started together all see one another.
  if (setup_->company) shared_source_ = make_shared_source(*catalog.source, catalog.files, *setup_->company);
  devices_ = open_devices(setup_->devices);
  const double opening_seconds = clock.seconds();
  FetchRequest request = fetch_request(*setup_);
  request.select_device = [devices = devices_](unsigned device) { return devices[device]->make_current(); };
  fetcher_ = (shared_source_ ? *shared_source_ : *catalog.source).make_fetcher(catalog.files, request);
  pipeline_ = std::make_unique<Pipeline>(catalog, *fetcher_, devices_);

  // Starting a library that reads into the GPU is part of the runtime's start-up. Any other fetcher is the
  // load's.
  const FetchTraits traits = fetcher_->probe();
  const double seconds = clock.seconds();
  const double runtime_seconds = traits.lands_on_device ? seconds : opening_seconds;
  report_.io = traits.io;
  report_.setup_seconds += runtime_seconds;
  report_.load_seconds = report_.plan_seconds + seconds - runtime_seconds;
  report_.total_seconds = report_.setup_seconds + report_.load_seconds;
}

std::vector<Tensor> Loader::run(const Layout& layout, const Schedule* planned, Destination& destination,
                                const OnProgress& on_progress) {
  const Stopwatch clock;
  const Catalog& catalog = *setup_->catalog;
  const Tuning tuning = tuner_.tune(layout, fetcher_->probe());
  if (setup_->options.verbose && tuner_.explain(tuning) != logged_tuning_)
    setup_->log.debug("{}", logged_tuning_ = tuner_.explain(tuning));
  std::optional<Schedule> fresh;
  if (planned == nullptr || planned->limits != tuning.limits)
    fresh = make_schedule(catalog, layout, devices_.size(), tuning.limits);
  const Schedule& schedule = fresh ? *fresh : *planned;

  catalog.source->settle(catalog.files);
  fetcher_->expect(ranges_to_read(schedule));
  std::vector<Tensor> tensors;
  const double seconds_before = report_.load_seconds + clock.seconds();
  const RunResult result =
      pipeline_->run(layout, schedule, tuning.settings, destination, [&](const Progress& progress) {
        // This thread only waits meanwhile, so the work is free here.
        if (tensors.empty()) tensors = describe_tensors(setup_, layout, schedule);
        if (on_progress) on_progress(progress);
      });
  describe_run(tuning, result.sizes, report_);
  if (destination.keeps_outputs()) attach_memory(setup_, destination, tensors);
  if (tuning.settings.checksums) attach_checksums(result.audit, tensors);
  const Evidence evidence{catalog, layout, schedule, result.audit, tensors, devices_};
  checks_.check_arrival(evidence);
  const double seconds = clock.seconds();
  checks_.check_values(evidence, on_progress);

  for (std::size_t i = 0; i < report_.ranks.size(); ++i)
    report_.ranks[i].seconds = seconds_before + result.seconds_by_rank[i];
  for (const Output& output : layout.outputs) report_.bytes_loaded += output.bytes;
  report_.bytes_sent += result.bytes_uploaded;
  report_.load_seconds += seconds;
  report_.total_seconds += clock.seconds();
  setup_->log.debug("a run of {} in {} took {:.4f} s", format_bytes(schedule.bytes_to_read),
                    format_count(schedule.windows.size(), "window"), seconds);
  return tensors;
}

Report Loader::report() const {
  Report report = report_;
  const FetchTotals totals = fetcher_->totals();
  report.bytes_read = totals.bytes;
  report.bytes_read_direct = totals.direct_bytes;
  report.bytes_read_mapped = totals.mapped_bytes;
  report.bytes_read_shared = totals.shared_bytes;
  report.bytes_read_in_place = totals.lent_bytes;
  report.bytes_fetched = totals.fetched_bytes;
  report.bytes_sent += totals.device_bytes;
  add_all(report, fetcher_->diagnostics());
  checks_.add_to(report);
  return report;
}

}  // namespace fst
