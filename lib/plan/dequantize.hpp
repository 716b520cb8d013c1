// --dequantize: which weights are right once they are multiplied by their scales, and what is then left over.
#pragma once

#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "plan/passes.hpp"
#include "plan/scales.hpp"

namespace fst::plan {

/// ComfyUI's sign that a model's FP8 weights have scales. It is FP8 itself, and its values mean nothing.
bool is_fp8_marker(const SourceTensor& tensor);

/// Whether this is a matrix of bytes in a model whose config names a quantisation, of whatever format.
bool holds_codes(const SourceTensor& tensor, Role role, const ModelConfig& config);

/// Whether the config has compressed-tensors' transforms that run with the model. They need not be stored.
bool rotates_activations(const ModelConfig& config);

class Dequantizer {
 public:
  explicit Dequantizer(const LayoutState& state);

  /// False if the tensor only served a quantised weight, and is dropped. A weight that may come out wrong
  /// throws Error (usage).
  bool convert(ConvertedTensor& tensor);

  /// The integer weights that were left as they are, for lack of a scale.
  [[nodiscard]] const std::vector<std::string_view>& unscaled() const { return unscaled_; }

 private:
  void find_companions();
  void convert_weight(ConvertedTensor& tensor);
  void check_unaltered(const Layer& layer) const;

  const LayoutState& state_;
  std::optional<BlockSize> block_;
  bool symmetric_;
  bool scales_are_exponents_ = false;  ///< if they are U8
  bool rotates_activations_ = false;
  /// By the name of a module: a tensor within it that has no known part in a quantised layer.
  std::unordered_map<std::string_view, std::string_view> strangers_;
  std::string_view loose_smoothing_;  ///< a smoothing factor that names no layer
  std::vector<std::string_view> unscaled_;
};

}  // namespace fst::plan
