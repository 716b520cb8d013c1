#pragma once

#include <cstdint>
#include <stop_token>

#include "pipeline/ledger.hpp"
#include "pipeline/slot_pool.hpp"

namespace fst {

/// Takes tasks from the pool until none is left, and gives the bytes that it sent over a bus. However it
/// ends, none of its reads is in flight.
std::uint64_t run_worker(const Run& run, SlotPool& pool, Ledger& ledger, unsigned thread,
                         const std::stop_token& stop);

}  // namespace fst
