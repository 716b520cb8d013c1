// --min-gbps and --baseline.
#pragma once

#include <map>
#include <string>

#include "bench/results.hpp"

namespace fst::bench {

constexpr unsigned results_schema = 1;

struct Gate {
  struct Earlier {
    double gb_per_s = 0;
    std::uint64_t bytes_loaded = 0;
    std::string cache;
  };

  double min_gbps = 0;
  double tolerance = 0.1;
  std::map<std::string, Earlier> baseline;  ///< by case name, in lower case

  /// From a percentage, such as "10" or "2.5%".
  void set_tolerance(std::string_view text);

  /// Reads an earlier --json. Throws Error (usage) unless it measured at least one of the cases in `planned`.
  void read_baseline(const std::string& path, const Results& planned);

  /// Notes each case's earlier figure and, if any case is too slow, sets Results::failure.
  void apply(Results& results) const;
};

}  // namespace fst::bench
