// What stands behind the public classes.
#pragma once

#include <future>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "fst/fst.hpp"
#include "pipeline/pipeline.hpp"
#include "plan/layout.hpp"
#include "schedule/schedule.hpp"
#include "verify/checks.hpp"

namespace fst::detail {

struct CheckpointState {
  Catalog catalog;
  double seconds = 0;
};

struct PlanState {
  std::shared_ptr<const CheckpointState> checkpoint;
  Options options;  ///< with a launcher's rank and Fp8::automatic resolved
  std::vector<DeviceInfo> devices;
  Layout layout;
  ScheduleLimits limits;
  Schedule schedule;
  PipelineSettings settings;
  Report report;  ///< of a dry run

  [[nodiscard]] const Catalog& catalog() const { return checkpoint->catalog; }
};

struct ModelState {
  Report report;
  std::vector<Tensor> tensors;
  std::mutex mutex;
  std::unordered_map<unsigned, std::unordered_map<std::string_view, const Tensor*>>
      by_rank;                 ///< made on demand
  std::future<void> clean_up;  ///< of the load's buffers, which takes milliseconds that the caller can use
};

/// The tensors of `layout`, which is the plan's or a batch of it. Without `loaded` they have no data.
/// `tensors` is memory to reuse.
std::vector<Tensor> make_tensors(const std::shared_ptr<const PlanState>& plan, const Layout& layout,
                                 const Schedule& schedule, const Loaded* loaded,
                                 std::vector<Tensor> tensors = {});

/// Opens the plan's devices, and runs schedules on them with every check that needs only that run.
class Loader {
 public:
  /// Starts `report` as the plan's.
  Loader(std::shared_ptr<const PlanState> plan, Report& report);

  /// Adds the run's figures to `report`.
  std::vector<Tensor> run(const Layout& layout, const Schedule& schedule, Sink* sink, Report& report,
                          const OnProgress& on_progress);

 private:
  std::shared_ptr<const PlanState> plan_;
  std::vector<std::shared_ptr<Device>> devices_;
  std::unique_ptr<Pipeline> pipeline_;
  Arrivals arrivals_;
};

}  // namespace fst::detail
