// The arithmetic of patches: chaining two, joining neighbours, and covering a tensor exactly once.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/origin.hpp"
#include "plan/layout.hpp"

namespace fst::plan {

/// From the rectangle's source to its output. A transposed one counts `to` within the rectangle itself.
Patch patch_of(const CopyRect& rect);

/// `wanted` leads from a tensor to an output, and `held` from the same tensor to a copy of a part of it.
/// Appends the patches from that copy to the output. With `keeps_rows`, each of their rows is a part of one
/// of `wanted`'s, and they have its `to_pitch`.
void append_overlap(const Patch& wanted, const Patch& held, bool keeps_rows, std::vector<Patch>& patches);

/// The same elements in as few patches as joining neighbours gives, in the order of their `to`.
std::vector<Patch> joined(std::vector<Patch> patches);

/// A patch from a whole tensor to one of the catalog's.
struct Tile {
  Patch patch;
  std::uint32_t source = 0;
};

/// Parts of the tiles that hold each of `count` elements exactly once; nothing if an element is in none.
/// Their starts ascend, and so do their ends. Of equal tiles, the first source's is taken.
std::optional<std::vector<Tile>> cover_once(std::span<const Tile> tiles, std::uint64_t count);

/// Throws Error (usage) if no plan should hold so many patches.
void check_patch_count(std::uint64_t count);

}  // namespace fst::plan
