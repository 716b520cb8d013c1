// Turns the ledger's audits into errors, a proof and diagnostics.
#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "fst/options.hpp"
#include "fst/progress.hpp"
#include "fst/report.hpp"
#include "pipeline/ledger.hpp"

namespace fst {

/// A finished run, and its tensors in the order of Layout::outputs.
struct Evidence {
  const Catalog& catalog;
  const Layout& layout;
  const Schedule& schedule;
  const Audit& audit;
  std::span<const Tensor> tensors;
  const Devices& devices;
};

/// What the runs of one load have shown. An iterator or a transfer makes a run for each batch, and each thing
/// is still said once. Every check throws Error (integrity).
class Checks {
 public:
  Checks(Verify verify, bool must_be_finite) : verify_(verify), must_be_finite_(must_be_finite) {}

  /// --verify fast, and the checksums that --save stored.
  void check_arrival(const Evidence& evidence);

  /// What takes no part in the load's time: --verify full, --check-finite, and the search for odd values.
  void check_values(const Evidence& evidence, const OnProgress& on_progress);

  /// Sets the proof and the quantisation error, and adds the diagnostics.
  void add_to(Report& report) const;

 private:
  /// The tensors that something is true of, each once, with how often it is.
  struct Examples {
    std::vector<std::string> labels;
    std::unordered_map<std::string, std::uint64_t> counts;  ///< by label
    std::string first_name;

    void add(std::string_view name, const std::string& label, std::uint64_t count);
    [[nodiscard]] std::string list(bool with_counts) const;
  };

  void check_stored(const Evidence& evidence);
  void look_at_tallies(const Evidence& evidence);

  Verify verify_;
  bool must_be_finite_;
  bool has_run_ = false;
  bool has_unpacked_ = false;
  bool has_uncompared_bytes_ = false;
  std::unordered_set<std::uint32_t> stored_crcs_matched_;  ///< sources, which two batches may share
  std::unordered_set<std::uint32_t> stored_crcs_unchecked_;
  Examples zeroed_;
  Examples overflowed_;
  std::uint64_t overflows_ = 0;
  std::string worst_quantized_;
  double worst_error_ = 0;
};

}  // namespace fst
