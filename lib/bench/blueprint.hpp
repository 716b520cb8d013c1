// The names, types and shapes of a synthetic model.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bench/sweep.hpp"
#include "fst/dtype.hpp"
#include "sys/numbers.hpp"

namespace fst::bench {

struct Weight {
  std::string name;
  DType dtype = DType::bf16;
  std::vector<std::uint64_t> shape;

  [[nodiscard]] std::uint64_t bytes() const { return bytes_of(dtype, element_count(shape)); }
};

struct Blueprint {
  std::vector<Weight> weights;
  std::string config;  ///< the text of config.json
};

/// A model of the family's proportions and within a percent or two of `bytes`, from 1 MB up. It shards for
/// 1, 2, 4 and 8 ranks.
Blueprint design_model(Family family, std::uint64_t bytes);

}  // namespace fst::bench
