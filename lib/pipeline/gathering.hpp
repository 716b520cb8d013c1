// Packs the bytes that a device keeps side by side as they are read, so that only they cross its bus.
#pragma once

#include <cstddef>

#include "pipeline/open_window.hpp"

namespace fst {

/// Gives the portion's pieces their places in its slot, and points their ops at the staging memory.
void plan_gathering(const Run& run, Portion& portion);

/// Copies what each device keeps of a chunk, which is at `data`. Owns nothing meanwhile.
void gather(const OpenWindow& open, Range chunk, const std::byte* data);

}  // namespace fst
