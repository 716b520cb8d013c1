#pragma once

#include <cstddef>

namespace fst {

/// memcpy for bytes that a device will read from `to`. The source is left in this core's cache and the target
/// is never fetched, which can double the speed of a core that copies from memory to memory.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes);

}  // namespace fst
