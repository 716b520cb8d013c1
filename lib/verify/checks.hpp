// Turns a run's sums into errors, warnings and lines of the report.
#pragma once

#include <span>
#include <vector>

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

/// What the runs of one load have shown so far. An iterator makes a run for each batch.
struct Arrivals {
  std::vector<bool> stored_crc_seen;  ///< by source, which two batches may share
  std::uint64_t stored_crcs_matched = 0;
  std::uint64_t stored_crcs_unchecked = 0;
};

/// --verify fast, and checksums stored by --save. Adds the run to `so_far`, and states the whole in `report`.
/// Throws Error (integrity).
void check_arrival(const Evidence& evidence, Arrivals& so_far, Report& report);

/// --verify full. Throws Error (integrity).
void check_against_reference(const Evidence& evidence, Report& report, const OnProgress& on_progress);

/// Zeroed tensors, overflows and quantisation error; with `must_be_finite`, throws Error (integrity) for NaNs
/// and infinities.
void check_values(const Evidence& evidence, bool must_be_finite, Report& report);

}  // namespace fst
