// Which conversion each tensor gets.
#include <algorithm>

#include "plan/passes.hpp"
#include "plan/scales.hpp"
#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/reserve.hpp"
#include "sys/text.hpp"

namespace fst::plan {
namespace {

constexpr std::string_view not_linear_words[] = {
    "emb",   "norm",     "head", "router", "gating",   "wte",   "wpe",     "classifier", "score",
    "token", "position", "bias", "lora",   "codebook", "logit", "predict", "table",      "pooler"};
constexpr std::string_view linear_words[] = {"proj", "linear", "dense", "fc"};

bool weight_is(const Layer& layer, DType type) {
  return layer.weight != nullptr && layer.weight->dtype == type;
}

bool is_scale_type(DType type) { return (is_float(type) && type != DType::f64) || type == DType::f8_e8m0; }

/// Whether --dequantize replaces the layer's weight.
bool is_scaled(const Layer& layer) {
  return layer.weight != nullptr && layer.scale != nullptr &&
         (is_fp8(layer.weight->dtype) || layer.weight->dtype == DType::i8);
}

bool is_packed(const Layer& layer) {
  if (layer.weight == nullptr || is_float(layer.weight->dtype)) return false;
  return layer.has(Role::qweight) || layer.has(Role::opaque) ||
         (layer.scale != nullptr && !is_scaled(layer)) || (layer.has(Role::packed) && layer.scale != nullptr);
}

class Converter {
 public:
  explicit Converter(LayoutState& state) : state_(state), options_(state.options) {
    if (options_.dequantize) block_ = state.config.block();
    if (options_.dequantize) symmetric_ = state.config.symmetric();
    if (options_.quantize) vocabulary_ = state.config.vocabulary();
    if (options_.quantize)
      state.layout.unquantized_layers = {"lm_head"};  // a layer even where it is tied and not stored
    double_cache_scales_ = options_.fp8 == Fp8::fnuz && !has_fnuz_cache_scales(state.catalog);
  }

  void add(std::uint32_t index) {
    const SourceTensor& source = state_.catalog.tensors[index];
    const auto& [layer, rule, role] = state_.layers.of(index);
    ConvertedTensor tensor{.name = source.name,
                           .shape = source.shape,
                           .layer = layer,
                           .rule = rule,
                           .source = index,
                           .role = role,
                           .dtype = source.dtype};
    if (options_.dequantize && is_scaled(*layer) && role >= Role::scale && role != Role::cache_scale) return;
    if (options_.dequantize && is_weight(role)) dequantize(tensor);
    if (options_.fp8 == Fp8::fnuz) to_fnuz(tensor);
    if (options_.quantize && is_weight(role) && is_linear(*layer, vocabulary_)) return quantize(tensor);
    if (options_.dtype && role <= Role::factor && is_float(source.dtype) && source.dtype != *options_.dtype) {
      tensor.conversion = Conversion::cast;
      tensor.dtype = *options_.dtype;
    }
    state_.tensors.push_back(tensor);
    constexpr std::string_view leaf = ".weight";
    if (options_.quantize && tensor.shape.size() == 2 && tensor.name.ends_with(leaf))
      state_.layout.unquantized_layers.insert(tensor.name.substr(0, tensor.name.size() - leaf.size()));
  }

  void finish() const {
    for (const ConvertedTensor& tensor : state_.tensors) state_.layout.conversions.insert(tensor.conversion);
    Diagnostics& diagnostics = state_.layout.diagnostics;
    if (options_.quantize && !state_.layout.quantized_to) {
      diagnostics.warn("nothing-quantized",
                       "--quantize found no linear weights. Name them in --rules, with \"linear\": true.");
    }
    if (!unscaled_.empty()) {
      std::vector<std::string> quoted(unscaled_.size());
      std::ranges::transform(unscaled_, quoted.begin(), quote);
      diagnostics.warn(
          "scale-missing",
          fmt::format("--dequantize left these INT8 weights as they are, as they have no scale: {}.",
                      join(quoted, ", ", 3)),
          unscaled_[0]);
    }
  }

 private:
  void dequantize(ConvertedTensor& tensor) {
    const Layer& layer = *tensor.layer;
    const auto refuse = [&](std::string_view cause) {
      fail(Failure::usage,
           "--dequantize cannot convert {}: {}. Load it as it is, or leave it out with --exclude.",
           quote(tensor.name), cause);
    };
    if (is_packed(layer)) {
      refuse("it is in a packed format (such as GPTQ, AWQ, MXFP4 or bitsandbytes), not plain FP8 or INT8");
    }
    if (!is_scaled(layer)) {
      if (is_fp8(tensor.dtype)) refuse("the checkpoint has no scale for it, such as a weight_scale");
      if (tensor.dtype == DType::i8 && tensor.name.ends_with("weight")) unscaled_.push_back(tensor.name);
      return;
    }
    if (layer.has(Role::zero_point) && !symmetric_) refuse("it has zero points, so it may be asymmetric");
    if (layer.has(Role::group_index)) refuse("its groups are reordered by a g_idx");
    if (layer.several_scales || layer.has(Role::global_scale))
      refuse("it has more than one tensor of scales");
    if (!is_scale_type(layer.scale->dtype)) {
      refuse(fmt::format("its scales are {}, not F32, F16, BF16 or F8_E8M0", name_of(layer.scale->dtype)));
    }
    tensor.conversion = Conversion::dequantize;
    tensor.dtype = options_.dtype.value_or(DType::bf16);
    tensor.scale_source = static_cast<std::uint32_t>(layer.scale - state_.catalog.tensors.data());
    if (layer.weight->bytes > 0) tensor.grid = stored_grid(layer, block_);
  }

  void to_fnuz(ConvertedTensor& tensor) const {
    const bool of_e4m3 = weight_is(*tensor.layer, DType::f8_e4m3);
    if (of_e4m3 && is_weight(tensor.role)) {
      if (tensor.layer->scale == nullptr) {
        fail(Failure::usage,
             "--fp8 fnuz cannot convert {}, which has no scale: relabelling E4M3 as E4M3FNUZ halves each "
             "value, and only doubling a weight_scale makes up for that. Use --fp8 keep, or --exclude it.",
             quote(tensor.name));
      }
      tensor.conversion = Conversion::to_fnuz;
      tensor.dtype = DType::f8_e4m3fnuz;
    } else if (tensor.role == Role::cache_scale
                   ? double_cache_scales_
                   : of_e4m3 && (tensor.role == Role::scale || tensor.role == Role::input_scale)) {
      if (!is_scale_type(tensor.dtype)) {
        fail(
            Failure::usage,
            "--fp8 fnuz cannot double the scale {}: it is {}, not F32, F16, BF16 or F8_E8M0. Use --fp8 keep.",
            quote(tensor.name), name_of(tensor.dtype));
      }
      tensor.conversion = Conversion::double_scale;
    }
  }

  void quantize(ConvertedTensor tensor) {
    const Layer& layer = *tensor.layer;
    if (!is_float(tensor.dtype) || layer.has(Role::scale) || layer.has(Role::factor)) {
      fail(Failure::usage,
           "--quantize cannot convert {}: it is {}{}, so it is quantised already. Start from unquantised "
           "weights, or make some with --dequantize --save.",
           quote(tensor.name), name_of(tensor.dtype), is_float(tensor.dtype) ? " with a scale" : "");
    }
    tensor.conversion = Conversion::quantize;
    tensor.dtype = *options_.quantize;
    tensor.grid = new_grid(layer, options_.scale);
    state_.tensors.push_back(tensor);
    state_.layout.quantized_to = tensor.dtype;
    ++state_.layout.quantized_weights;
    if (tensor.name == "lm_head.weight") state_.layout.unquantized_layers.erase("lm_head");

    std::span<std::uint64_t> shape = state_.store(tensor.shape);
    shape.end()[-2] /= tensor.grid.block_rows;
    shape.back() /= tensor.grid.block_cols;
    tensor.shape = options_.scale == Scale::tensor && shape.size() == 2 ? shape.first(1) : shape;
    tensor.name = state_.store(std::string(tensor.name) + "_scale");
    tensor.role = Role::scale;
    tensor.conversion = Conversion::make_scale;
    tensor.dtype = DType::f32;
    state_.tensors.push_back(tensor);
  }

  LayoutState& state_;
  const Options& options_;
  std::optional<BlockSize> block_;
  std::optional<std::uint64_t> vocabulary_;
  bool symmetric_ = false;
  bool double_cache_scales_ = false;
  std::vector<std::string_view> unscaled_;
};

}  // namespace

bool is_linear(const Layer& layer, std::optional<std::uint64_t> vocabulary) {
  const SourceTensor* weight = layer.weight;
  if (weight == nullptr || weight->bytes == 0) return false;
  const std::size_t dimensions = layer.experts() == Experts::stacked ? 3 : 2;
  if (weight->shape.size() != dimensions && !layer.has(Role::packed)) return false;
  if (layer.rule != nullptr && layer.rule->linear) {
    return *layer.rule->linear && (weight->shape.size() == dimensions || !is_float(weight->dtype));
  }

  // With no rule to say, it takes a matrix called weight, in a numbered block or named like a linear layer.
  if (!weight->name.ends_with(".weight") || weight->shape[0] == vocabulary) return false;
  const std::string name = lower(layer.name);
  const auto in_name = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  if (std::ranges::any_of(not_linear_words, in_name)) return false;
  const auto components = split(name, '.');
  if (std::ranges::count(components, "gate") > 0) return false;
  return std::ranges::any_of(linear_words, in_name) || !last_number_in(components).empty();
}

void convert(LayoutState& state, const std::vector<bool>& chosen) {
  Converter converter(state);
  reserve_large(state.tensors, chosen.size() * (state.options.quantize ? 2 : 1));
  for (std::uint32_t index = 0; index < chosen.size(); ++index) {
    if (chosen[index]) converter.add(index);
  }
  converter.finish();
}

}  // namespace fst::plan
