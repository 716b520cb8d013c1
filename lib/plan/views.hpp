// The other way to a layout: from a caller's copies, and with no rules. A copy may have any number of
// dimensions and any strides, and is taken apart into the rectangles that the rest of the library knows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "fst/copy.hpp"
#include "plan/layout.hpp"

namespace fst {

/// A copy whose strides would take more rectangles than this is refused. Each costs about a kilobyte.
constexpr std::uint64_t rects_per_copy_limit = 1 << 18;

/// A rectangle of a copy, and where it goes.
struct PlacedRect {
  CopyRect rect;
  DType dtype = DType::u8;  ///< of the destination
  Extent memory;            ///< the bytes that it writes; the offset is an address
  bool is_slice = false;    ///< its copy leaves some of the tensor out
};

/// Appends the rectangles of a copy from Catalog::tensors[source]. Throws Error (usage) if the view is out of
/// range or the copy is otherwise impossible. Rectangles may still overlap each other.
void split_copy(const Catalog& catalog, std::uint32_t source, const Copy& copy,
                std::vector<PlacedRect>& rects);

/// Makes an output of each rectangle, in order and under its source's name.
Layout layout_of_copies(const Catalog& catalog, unsigned rank, std::span<const PlacedRect> rects);

}  // namespace fst
