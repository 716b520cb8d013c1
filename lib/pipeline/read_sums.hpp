// The CRCs of what was read, which verification later compares with what is on the device.
#pragma once

#include <vector>

#include "pipeline/job.hpp"
#include "schedule/pieces.hpp"

namespace fst {

/// Adds the terms of a finished read while its bytes are still in this thread's cache. `data` is where its
/// first byte lies, and `pieces` is scratch.
void sum_what_was_read(Job& job, const Task& read, const std::byte* data, std::vector<Piece>& pieces);

}  // namespace fst
