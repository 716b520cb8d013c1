// Joins a source, the pipeline and the checks. A whole load, an iterator and a transfer all go through it.
#pragma once

#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "load/setup.hpp"
#include "load/tuning.hpp"
#include "pipeline/pipeline.hpp"
#include "verify/checks.hpp"

namespace fst {

class Loader {
 public:
  /// Opens the devices. `report` is what is known before the first run.
  Loader(std::shared_ptr<const LoadSetup> setup, Report report);

  [[nodiscard]] const Devices& devices() const { return devices_; }

  /// Fills the destination with the layout's outputs, and makes every check that needs only this run. It uses
  /// `planned`, if there is one, unless the page cache has changed so that another schedule is better.
  std::vector<Tensor> run(const Layout& layout, const Schedule* planned, Destination& destination,
                          const OnProgress& on_progress);

  /// Covers all runs so far.
  [[nodiscard]] Report report() const;

 private:
  std::shared_ptr<const LoadSetup> setup_;
  Report report_;
  Tuner tuner_;
  std::string logged_tuning_;
  Checks checks_;
  std::unique_ptr<Source> shared_source_;
  Devices devices_;
  std::unique_ptr<Fetcher> fetcher_;
  std::unique_ptr<Pipeline> pipeline_;
};

/// The outputs of a layout as tensors without data or checksums. They keep `setup` alive.
std::vector<Tensor> describe_tensors(const std::shared_ptr<const LoadSetup>& setup, const Layout& layout,
                                     const Schedule& schedule);

/// Cancels a run on another thread once a stop is requested.
OnProgress cancel_on(const std::stop_token& stop);

}  // namespace fst
