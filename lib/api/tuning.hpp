// The engine and the defaults that follow from the machine.
#pragma once

#include "api/state.hpp"

namespace fst::detail {

/// Sets plan.settings and plan.limits, and notes in plan.report what was chosen and why.
void tune(PlanState& plan);

}  // namespace fst::detail
