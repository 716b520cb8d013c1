// The tensors that transformers or vLLM keeps in F32 when the rest of a model has 16 bits.
#pragma once

#include <string_view>
#include <vector>

#include "fst/dtype.hpp"
#include "plan/model_config.hpp"

namespace fst::plan {

class KeptInF32 {
 public:
  /// For a cast to F16 or BF16. The config may be empty.
  KeptInF32(const ModelConfig& config, DType target);

  [[nodiscard]] bool covers(std::string_view tensor) const;

 private:
  std::vector<std::string_view> fragments_;
};

}  // namespace fst::plan
