// Turns a run's sums into errors, warnings and lines of the report.
#pragma once

#include <span>

#include "fst/options.hpp"
#include "fst/report.hpp"
#include "pipeline/pipeline.hpp"

namespace fst {

/// A finished run, and its tensors in the order of Layout::outputs.
struct Evidence {
  const Catalog& catalog;
  const Layout& layout;
  const Schedule& schedule;
  const Loaded& loaded;
  std::span<const Tensor> tensors;
  const std::vector<std::shared_ptr<Device>>& devices;
};

/// --verify fast, and checksums stored by --save. Throws Error (integrity).
void check_arrival(const Evidence& evidence, Report& report);

/// --verify full. Throws Error (integrity).
void check_against_reference(const Evidence& evidence, Report& report, const OnProgress& on_progress);

/// Zeroed tensors, overflows and quantisation error; with `must_be_finite`, throws Error (integrity) for NaNs
/// and infinities.
void check_values(const Evidence& evidence, bool must_be_finite, Report& report);

}  // namespace fst
