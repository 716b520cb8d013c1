// The threads, slots and sizes of a run, where the options leave them open.
#pragma once

#include <string>

#include "load/setup.hpp"
#include "pipeline/run.hpp"
#include "sys/machine.hpp"

namespace fst {

struct Tuning {
  FetchTraits traits;
  PipelineSettings settings;
  ScheduleLimits limits;
};

class Tuner {
 public:
  explicit Tuner(const LoadSetup& setup) : setup_(setup) {}

  [[nodiscard]] Tuning tune(const Layout& layout, const FetchTraits& traits) const;

  /// For the log: what was chosen, and why.
  [[nodiscard]] std::string explain(const Tuning& tuning) const;

 private:
  [[nodiscard]] unsigned default_threads(const FetchTraits& traits) const;
  [[nodiscard]] bool borrows(const Layout& layout, const Tuning& tuning) const;
  [[nodiscard]] bool fills_bus_packed(const Tuning& tuning) const;
  [[nodiscard]] std::uint64_t best_copy_bytes(const Tuning& tuning) const;
  [[nodiscard]] unsigned spare_slots(const Tuning& tuning) const;
  std::uint64_t size_slots(const Layout& layout, std::uint64_t in_flight, Tuning& tuning) const;

  const LoadSetup& setup_;
  unsigned cpus_ = usable_cpus();
};

/// Puts a run's engine, threads and staging memory into a report. Of several runs, the largest figures stay.
void describe_run(const Tuning& tuning, const RunSizes& sizes, Report& report);

}  // namespace fst
