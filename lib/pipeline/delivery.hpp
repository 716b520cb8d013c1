// From a slot that has been read to the outputs on each device.
#pragma once

#include <cstdint>

#include "pipeline/ledger.hpp"
#include "pipeline/run.hpp"
#include "pipeline/slot.hpp"

namespace fst {

/// Queues the work of a slot that has been cut, and gives the bytes that it sends over a bus. The slot's
/// memory is in use until its queues have finished.
std::uint64_t deliver(const Run& run, Ledger& ledger, Slot& slot);

}  // namespace fst
