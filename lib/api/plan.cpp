// From options and headers to a plan.
#include <algorithm>

#include "api/state.hpp"
#include "api/tuning.hpp"
#include "devices/devices.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::uint64_t rules_file_limit = MiB;

/// A member that was assigned gets the limits and the rounding of one that was set from text.
Options checked(Options options) {
  const auto set_again = [&](std::string_view name, std::uint64_t number) {
    if (number != 0) options.set(name, std::to_string(number));
  };
  set_again("threads", options.threads);
  set_again("chunk-size", options.chunk_size);
  set_again("queue-depth", options.queue_depth);
  set_again("tp", options.tp);
  if (options.dtype) options.set("dtype", name_of(*options.dtype));
  if (options.quantize) options.set("quantize", name_of(*options.quantize));
  if (options.verify == Verify::off && (!options.check.empty() || !options.write_manifest.empty())) {
    fail(Failure::usage, "A manifest is made of checksums: drop --verify off.");
  }
  return options;
}

/// Settles which ranks this process loads, and on which devices.
void place_ranks(detail::PlanState& plan) {
  Options& options = plan.options;
  const auto launcher = find_launcher();
  const unsigned tp = options.tp != 0 ? options.tp : std::max(1U, plan.catalog().saved_tp);
  if (launcher && !options.rank && tp > 1) {
    if (launcher->world_size == tp) {
      options.rank = launcher->rank;
      plan.report.notes.push_back(
          fmt::format("Started by {}, so this process loads rank {} alone.", launcher->name, launcher->rank));
    } else if (launcher->world_size > 1) {
      plan.report.warnings.push_back(fmt::format(
          "{} started {} processes for {} ranks, so each loads them all. Give --rank, or start {}.",
          launcher->name, launcher->world_size, tp, tp));
    }
  }

  if (const auto opened = plan.catalog().only_rank) {
    if (options.rank.value_or(*opened) != *opened) {
      fail(Failure::usage, "{} was opened for rank {} alone. Open it again for rank {}, or for all.",
           printable(plan.catalog().label), *opened, *options.rank);
    }
    options.rank = opened;
  }

  const Stopwatch clock;
  DeviceChoice choice = choose_devices(options.device, launcher.has_value());
  plan.report.setup_seconds += clock.seconds();
  if (!choice.note.empty()) plan.report.notes.push_back(choice.note);
  plan.devices = std::move(choice.devices);
  const bool named = options.device.find(':') != std::string::npos;
  if (named && !launcher && plan.devices.size() > tp) {
    plan.report.notes.push_back(fmt::format(
        "{} were named for {}, so some stay empty. --tp {} uses them all.",
        format_count(plan.devices.size(), "device"), format_count(tp, "rank"), plan.devices.size()));
  }
  if (options.rank || tp == 1 || !named) {
    // The device follows the local rank: the global one may be beyond this host's devices.
    const unsigned turn = launcher ? launcher->local_rank : options.rank.value_or(0);
    plan.devices = {plan.devices[turn % plan.devices.size()]};
  }
  if (plan.devices.size() > tp) plan.devices.resize(tp);
}

void resolve_fp8(detail::PlanState& plan) {
  if (plan.options.fp8 != Fp8::automatic) return;
  const auto computes_in_fnuz = [](const DeviceInfo& device) {
    return device.architecture.starts_with("gfx94");
  };
  const bool fnuz = std::ranges::all_of(plan.devices, computes_in_fnuz) && !plan.options.dequantize;
  plan.options.fp8 = fnuz ? Fp8::fnuz : Fp8::keep;
  if (fnuz && plan.options.quantize == DType::f8_e4m3) plan.options.quantize = DType::f8_e4m3fnuz;
  plan.report.notes.emplace_back(fnuz ? "--fp8 auto chose fnuz, which gfx94x computes with."
                                      : "--fp8 auto keeps FP8 as it is: only gfx94x needs fnuz.");
}

QuantizationReport summarize_quantization(const Catalog& catalog, const Layout& layout) {
  QuantizationReport summary{.tensors = layout.quantized_weights};
  for (const Output& output : layout.outputs) {
    for (const CopyRect& rect : layout.rects_of(output)) {
      const auto elements = static_cast<std::int64_t>(rect.rows * rect.cols);
      if (rect.conversion == Conversion::make_scale)
        summary.bytes_saved -= elements * std::int64_t{sizeof(float)};
      if (rect.conversion != Conversion::quantize) continue;
      summary.bytes_saved += elements * ((bits_of(catalog.tensors[rect.source].dtype) / 8) - 1);
    }
  }
  return summary;
}

void describe_plan(detail::PlanState& plan) {
  const Catalog& catalog = plan.catalog();
  const Layout& layout = plan.layout;
  Report& report = plan.report;
  report.dry_run = true;
  report.streamed = plan.options.stream;
  report.checkpoint = catalog.label;
  report.files = catalog.files.size();
  for (const SourceTensor& tensor : catalog.tensors) report.checkpoint_bytes += tensor.bytes;
  report.tp = layout.tp;
  report.verify = plan.options.verify;
  report.unmatched_bytes = layout.unmatched_bytes;
  report.bytes_read = plan.schedule.bytes_to_read;
  for (std::size_t i = 0; i < layout.ranks.size(); ++i) {
    const DeviceInfo& device = plan.devices[plan.schedule.device_of_arena[i]];
    report.ranks.push_back({.rank = layout.ranks[i],
                            .device = device.id,
                            .device_name = device.name,
                            .memory_bytes = report.streamed ? 0 : plan.schedule.arena_bytes[i]});
  }
  for (std::size_t i = 0; i < layout.outputs.size(); ++i) {
    RankReport& rank = report.ranks[plan.schedule.routes[i].arena];
    ++rank.tensors;
    rank.bytes_loaded += layout.outputs[i].bytes;
    report.bytes_loaded += layout.outputs[i].bytes;
  }
  const WorkspaceMap map(layout, plan.schedule, plan.settings,
                         plan.devices.front().id.kind == DeviceKind::cpu);
  report.threads = map.threads;
  report.queue_depth = map.depth;
  report.staging_host_bytes = map.host_bytes();
  report.staging_device_bytes = map.device_bytes();
  if (layout.quantized_to) report.quantization = summarize_quantization(catalog, layout);
  for (const Diagnostics* diagnostics : {&catalog.diagnostics, &layout.diagnostics}) {
    for (const Diagnostic& diagnostic : *diagnostics) report.add(diagnostic);
  }
}

}  // namespace

Checkpoint::Checkpoint(const std::vector<std::string>& paths, const Options& options) {
  const Stopwatch clock;
  auto state = std::make_shared<detail::CheckpointState>(open_catalog(paths, options));
  state->seconds = clock.seconds();
  state_ = std::move(state);
}

std::vector<std::string> Checkpoint::files() const {
  std::vector<std::string> paths;
  paths.reserve(state_->catalog.files.size());
  for (const SourceFile& file : state_->catalog.files) paths.push_back(file.path);
  return paths;
}

Plan::Plan(const Checkpoint& checkpoint, const Options& options) {
  const Stopwatch clock;
  auto plan = std::make_shared<detail::PlanState>(checkpoint.state_, checked(options));
  const Catalog& catalog = plan->catalog();
  place_ranks(*plan);
  resolve_fp8(*plan);
  const Json config = layout_needs_config(catalog, plan->options) ? read_model_config(catalog) : Json{};
  const Json rules =
      options.rules.empty() ? Json{} : read_json_file(options.rules, rules_file_limit, Failure::usage);
  plan->layout = make_layout(catalog, config, rules, plan->options);
  detail::tune(*plan);
  plan->schedule = make_schedule(catalog, plan->layout, plan->devices.size(), plan->limits);
  describe_plan(*plan);
  Report& report = plan->report;
  report.total_seconds = checkpoint.state_->seconds + clock.seconds();
  report.plan_seconds = report.total_seconds - report.setup_seconds;
  state_ = std::move(plan);
}

Report Plan::report() const { return state_->report; }

std::vector<Tensor> Plan::tensors() const {
  return detail::make_tensors(state_, state_->layout, state_->schedule, nullptr);
}

}  // namespace fst
