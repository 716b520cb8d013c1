// The tensors that wait in scratch memory: see Hold.
#pragma once

#include "schedule/schedule.hpp"

namespace fst {

/// Decides which sources are held and on which devices, and gives peaks and scales their lasting places.
void choose_holds(const Catalog& catalog, const Layout& layout, Schedule& schedule);

/// Gives held weights places in a ring, adds the steps that quantise them, and makes each step wait for what
/// it needs: a conversion for the whole weight, and a read for the conversion that frees its place.
void add_hold_steps(const Catalog& catalog, const ScheduleLimits& limits, Schedule& schedule);

}  // namespace fst
