// From options and headers to a plan.
#pragma once

#include <memory>

#include "load/setup.hpp"
#include "plan/merging.hpp"
#include "schedule/schedule.hpp"

namespace fst {

struct LoadPlan {
  LoadSetup setup;
  Layout layout;
  Schedule schedule;  ///< for the page cache as it was then; a load makes another if it must
  Report report;      ///< what each load's report starts from
  Report dry_run;
  std::shared_ptr<const MergedRanks> merged;  ///< if saved ranks are merged; the layout's names point into it
};

/// Reads no tensor data and opens no device. `seconds_so_far` went on the headers.
LoadPlan make_plan(std::shared_ptr<const Catalog> checkpoint, const Options& wishes, double seconds_so_far,
                   Planner planner = Planner::current);

/// It keeps the whole plan alive, and with it the names and shapes that tensors point to.
inline std::shared_ptr<const LoadSetup> setup_of(const std::shared_ptr<const LoadPlan>& plan) {
  return {plan, &plan->setup};
}

}  // namespace fst
