#pragma once

#include "schedule/schedule.hpp"

namespace fst {

/// Makes the windows that read the schedule's inputs, in file order within each round.
void cut_windows(const Catalog& catalog, const Layout& layout, Schedule& schedule);

}  // namespace fst
