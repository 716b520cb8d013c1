// The tensors that wait in scratch memory: see Hold.
#pragma once

#include "schedule/schedule.hpp"

namespace fst {

/// What a source takes of the ring of held weights.
inline std::uint64_t bytes_in_ring(const Hold* hold, const SourceTensor& source) {
  return hold != nullptr && hold->for_peaks ? round_up(source.bytes, tensor_alignment) : 0;
}

/// The most that the weights which join a step midway may take of the ring.
inline std::uint64_t held_bytes_a_step(const ScheduleLimits& limits) { return 2 * limits.window_bytes; }

/// With this much ring beyond the largest weight, no step overwrites a weight whose conversion would have to
/// wait for that same step.
inline std::uint64_t least_hold_slack(const ScheduleLimits& limits) {
  return (2 * held_bytes_a_step(limits)) + limits.hold_window_bytes;
}

/// Decides which sources are held and on which devices, and gives peaks and scales their places.
void choose_holds(const Catalog& catalog, const Layout& layout, const ScheduleLimits& limits,
                  Schedule& schedule);

/// Gives held weights places in a ring, adds the steps that quantise them, and makes each step wait for what
/// it needs: a conversion for the whole weight, and a read for the conversion that frees its place.
void add_hold_steps(const Catalog& catalog, const ScheduleLimits& limits, Schedule& schedule);

}  // namespace fst
