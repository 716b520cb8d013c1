// The second opinion behind --verify full: read, slice and convert on the CPU, an element at a time.
// It shares the layout and the number formats with the pipeline, and none of its scheduling or copying.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/backend.hpp"
#include "fst/progress.hpp"
#include "plan/layout.hpp"

namespace fst {

struct Difference {
  std::uint32_t output = 0;
  std::optional<std::uint64_t> byte;  ///< the first wrong one, if the tensor is resident
};

/// Computes these outputs again, and gives those whose bytes or checksums differ, in order.
std::vector<Difference> recompute(const Catalog& catalog, const Layout& layout,
                                  std::span<const Tensor> tensors, std::span<const std::uint32_t> outputs,
                                  const std::vector<std::shared_ptr<Device>>& devices,
                                  const OnProgress& on_progress);

/// Names the tensor, and the file and offset that the wrong byte came from.
std::string describe(const Catalog& catalog, const Layout& layout, const Difference& difference);

}  // namespace fst
