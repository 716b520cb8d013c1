#pragma once

#include "schedule/schedule.hpp"

namespace fst {

/// Puts windows that don't wait for one another into the order that keeps the disk and the buses busy.
void order_windows(Schedule& schedule);

}  // namespace fst
