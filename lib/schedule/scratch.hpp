// The tensors that wait in scratch memory: see ScratchCopy.
#pragma once

#include "schedule/schedule.hpp"

namespace fst {

/// What a source takes of the ring in which weights wait for their peaks.
inline std::uint64_t bytes_in_ring(const ScratchCopy* scratch_copy, const SourceTensor& source) {
  return scratch_copy != nullptr && scratch_copy->for_peaks ? round_up(source.bytes, tensor_alignment) : 0;
}

/// The most that the weights which join a window midway may take of the ring.
inline std::uint64_t ring_bytes_per_window(const ScheduleLimits& limits) { return 2 * limits.window_bytes; }

/// With this much ring beyond the largest weight, no window overwrites a weight whose conversion would have
/// to wait for that same window.
inline std::uint64_t least_scratch_slack(const ScheduleLimits& limits) {
  return (2 * ring_bytes_per_window(limits)) + limits.scratch_window_bytes;
}

/// Decides which sources get a scratch copy and on which devices, and gives peaks and scales their places.
void choose_scratch_copies(const Catalog& catalog, const Layout& layout, const ScheduleLimits& limits,
                           Schedule& schedule);

/// Gives the weights that need peaks places in a ring, adds the windows that quantise them, and makes each
/// window wait for what it needs: a conversion for the whole weight, and a read for the conversion that frees
/// its place.
void add_quantizing_windows(const Catalog& catalog, const ScheduleLimits& limits, Schedule& schedule);

}  // namespace fst
