// From a window that has been read to the outputs on each device.
#pragma once

#include <cstdint>

#include "pipeline/ledger.hpp"
#include "pipeline/open_window.hpp"
#include "pipeline/run.hpp"

namespace fst {

/// Queues the work of a window that has been cut, and gives the bytes that it sends over a bus. Its slots
/// are in use until their queues have finished.
std::uint64_t deliver(const Run& run, Ledger& ledger, const OpenWindow& open);

}  // namespace fst
