// A plan loaded in one run, with the checks and the saving that concern a whole load.
#pragma once

#include <future>
#include <memory>
#include <span>
#include <vector>

#include "fst/copy.hpp"
#include "fst/progress.hpp"
#include "load/planning.hpp"

namespace fst {

struct CallerBuffers {
  std::span<const Buffer> buffers;  ///< by output
  GpuStream stream = nullptr;
};

struct WholeLoad {
  std::vector<Tensor> tensors;
  Report report;
  /// Freeing the staging memory takes milliseconds, which the caller can use. Destroying this waits for it.
  std::shared_ptr<std::future<void>> clean_up;
};

/// Without `buffers`, the options say where the outputs go.
WholeLoad load_whole(const std::shared_ptr<const LoadPlan>& plan, const CallerBuffers* buffers,
                     const OnProgress& on_progress);

}  // namespace fst
