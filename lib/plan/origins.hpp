// Where in whole tensors a layout's outputs come from. It looks at rectangles alone, and knows no rules.
#pragma once

#include <optional>
#include <string_view>
#include <unordered_map>

#include "plan/layout.hpp"

namespace fst {

/// "Whole" means after any conversion. If the catalog is of saved ranks, their own origins must be known, and
/// are followed back. The layout must not be fused, and both must outlive this object.
class OriginFinder {
 public:
  OriginFinder(const Catalog& catalog, const Layout& layout);

  /// Nothing if the output is all of its tensor.
  [[nodiscard]] std::optional<Origin> origin_of(const Output& output) const;

 private:
  [[nodiscard]] Origin traced(const Output& output) const;

  const Catalog& catalog_;
  const Layout& layout_;
  /// No rectangle leads to these.
  std::unordered_map<std::string_view, const SourceTensor*> empty_tensors_;
};

/// Null if the tensor holds nothing of the whole one.
const std::vector<std::uint64_t>* whole_shape_of(const SourceTensor& tensor);

/// From the whole tensor to this one, which may be all of it.
std::vector<Patch> patches_of(const SourceTensor& tensor);

}  // namespace fst
