// Saved ranks, loaded for another number of ranks. They are planned as the whole tensors that they were cut
// from, and the plan's rectangles are then redirected to the saved tensors that hold those elements.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/layout.hpp"

namespace fst {

/// Throws Error (usage) if these saved ranks can't be merged whatever their origins, and (checkpoint) if the
/// record of those is damaged.
void check_mergeable(const Catalog& saved, const Options& options);

/// A catalog like `saved` in all else, whose tensors are to be whole. It has none yet.
Catalog unsplit_catalog(const Catalog& saved);

/// For each name in a catalog of saved ranks, the tensors that have it, in the order of their ranks.
std::vector<std::vector<std::uint32_t>> tensors_by_name(const Catalog& saved);

class MergedRanks {
 public:
  /// The origins of the catalog's tensors must be known, and it must outlive this object. Throws Error
  /// (checkpoint) if the ranks disagree about a tensor.
  explicit MergedRanks(const Catalog& saved);

  /// To make a layout of, which then points into this object. Its tensors are in no file.
  [[nodiscard]] const Catalog& whole() const { return whole_; }

  /// Turns a layout of whole() into one of the saved ranks. Throws Error (usage) for a conversion that needs
  /// a tensor in one piece, and (checkpoint) if no rank has some part of a tensor.
  void redirect(Layout& layout) const;

 private:
  const Catalog& saved_;
  Catalog whole_;
  std::vector<std::vector<std::uint32_t>> holders_;  ///< by whole tensor: the saved ones of its name
};

}  // namespace fst
