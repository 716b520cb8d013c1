// Which dimension of each tensor the ranks share, and in what units.
#include <numeric>

#include "plan/passes.hpp"
#include "plan/scales.hpp"
#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst::plan {
namespace {

constexpr std::uint64_t mxfp4_group = 32;

bool is_stacked(const ConvertedTensor& tensor) {
  return tensor.rule != nullptr && tensor.rule->experts == Experts::stacked;
}

bool is_scale_like(Role role) {
  return role == Role::factor || role == Role::scale || role == Role::zero_point;
}

/// The outputs of a layer, counted where they aren't packed; 0 if its weight isn't at hand.
std::uint64_t outputs_of(const Layer& layer) {
  const SourceTensor* counted = layer.has(Role::qweight) ? layer.scale : layer.weight;
  const std::size_t axis = (layer.experts() == Experts::stacked ? 1 : 0) + (layer.in_out() ? 1 : 0);
  return counted != nullptr && axis < counted->shape.size() ? counted->shape[axis] : 0;
}

class Sharder {
 public:
  Sharder(LayoutState& state, Slicer& slicer)
      : state_(state),
        slicer_(slicer),
        block_(state.config.block()),
        reordered_(state.config.may_reorder_groups()),
        kernel_layout_(state.config.has_kernel_layout()),
        experts_(state.options.ep ? state.numbered_experts() : 0) {}

  void share(ConvertedTensor& tensor) {
    if (state_.options.ep && tensor.layer->expert) {
      tensor.expert_ranks = slicer_.slice({&whole_experts(), experts_}, tensor.name, tensor.shape);
    } else if (state_.options.ep && is_stacked(tensor)) {
      const SourceTensor* weight = tensor.layer->weight;
      const bool one_an_expert = !tensor.shape.empty() && (weight == nullptr || weight->shape.empty() ||
                                                           tensor.shape[0] == weight->shape[0]);
      if (one_an_expert) cut_along(tensor, 0, {&whole_experts(), tensor.shape[0]});
    } else if (tensor.rule == nullptr || tensor.rule->split == Split::unknown) {
      if (tensor.shape.size() >= 2 && tensor.conversion != Conversion::make_scale) {
        state_.layout.unmatched_bytes += state_.catalog.tensors[tensor.source].bytes;
      }
    } else if (tensor.rule->split != Split::replicate) {
      split_by_rule(tensor);
    }
  }

 private:
  static const std::vector<Segment>& whole_experts() {
    static const std::vector<Segment> segments = {{Segment::Unit::experts}};
    return segments;
  }

  void split_by_rule(ConvertedTensor& tensor) {
    const Layer& layer = *tensor.layer;
    if (layer.has(Role::opaque) || (layer.has(Role::qweight) && kernel_layout_)) {
      fail(Failure::usage,
           "{} cannot be split: it is packed for one kernel (by bitsandbytes, or AWQ other than GEMM). Use "
           "another quantisation of the model. TP sizes that work: 1.",
           quote(tensor.name));
    }
    if (is_stacked(tensor) && is_weight(tensor.role) && tensor.shape.size() < 3) {
      fail(Failure::usage,
           "The rule {} calls {} {} a stack of experts, which has three dimensions. Give --rules.",
           quote(tensor.rule->label), quote(tensor.name), format_shape(tensor.shape));
    }
    const bool by_rows = tensor.rule->split == Split::row;
    tensor.first_rank_only = tensor.role == Role::bias && tensor.rule->bias_on_first_rank;
    const int axis = by_rows ? axes_of(tensor).in : axes_of(tensor).out;
    if (axis == no_axis) return;

    Cut cut{&tensor.rule->segments, tensor.shape[axis]};
    cut.unpacked = tensor.role == Role::weight && !by_rows;
    if (layer.has(Role::packed)) cut.group = mxfp4_group;
    if (is_scale_like(tensor.role) && tensor.rule == layer.rule) {
      // Scattered groups: any rank's inputs may belong to any of them.
      if (by_rows && layer.has(Role::group_index) && (reordered_ || !layer.has(Role::qweight))) return;
      if (!in_blocks(tensor, axis, cut) && cut.extent == 1) return;
    }
    if (tensor.rule->split == Split::vocabulary && cut.block == 1 && cut.extent > 0) {
      // Padding is counted in tokens, of which an entry may pack several.
      const std::uint64_t tokens = outputs_of(layer);
      if (tokens > cut.extent && tokens % cut.extent != 0) {
        fail(Failure::usage,
             "{} packs {} tokens unevenly into {} entries, so it can't be padded. Replicate it with --rules.",
             quote(tensor.name), tokens, cut.extent);
      }
      if (tokens > cut.extent) cut = {cut.segments, tokens, tokens / cut.extent};
    }
    cut_along(tensor, axis, cut);
  }

  /// Restates the cut of a layer's scales in its weight's values, because a last block may be partial.
  bool in_blocks(const ConvertedTensor& tensor, int axis, Cut& cut) const {
    const Layer& layer = *tensor.layer;
    if (layer.scale != &state_.catalog.tensors[tensor.source] || layer.weight == nullptr ||
        layer.weight->bytes == 0 || bits_of(layer.weight->dtype) != 8 || layer.weight->dtype == DType::u8 ||
        tensor.shape.size() != (is_stacked(tensor) ? 3U : 2U) ||
        tensor.shape.size() != layer.weight->shape.size()) {
      return false;
    }
    if (cut.extent == 1 && !format_block(layer, block_)) return false;
    cut.extent = layer.weight->shape[axis];
    cut.block = block_of(layer, block_)[axis + 2 - tensor.shape.size()];
    return true;
  }

  void cut_along(ConvertedTensor& tensor, int axis, Cut cut) {
    if (cut.extent == 0) return;
    if (bits_of(tensor.dtype) < 8) {
      cut.multiple = 8 / std::gcd<std::uint64_t>(
                             8, element_count(tensor.shape.subspan(axis + 1)) * bits_of(tensor.dtype));
    }
    tensor.axis = axis;
    tensor.slicing = slicer_.slice(cut, tensor.name, tensor.shape);
  }

  LayoutState& state_;
  Slicer& slicer_;
  std::optional<BlockSize> block_;
  bool reordered_;
  bool kernel_layout_;
  std::uint64_t experts_;
};

}  // namespace

Axes axes_of(const ConvertedTensor& tensor) {
  const Layer& layer = *tensor.layer;
  const int first = is_stacked(tensor) ? 1 : 0;
  const auto dimensions = static_cast<std::int64_t>(tensor.shape.size()) - first;
  const bool own_rule = tensor.rule != layer.rule;
  if (dimensions < 1) return {};
  if (tensor.role == Role::group_index) return {.in = first};
  if (tensor.role > Role::zero_point) return {};
  if (dimensions >= 2) {
    return (own_rule ? tensor.rule->in_out : layer.in_out()) ? Axes{first + 1, first}
                                                             : Axes{first, first + 1};
  }
  if (own_rule || !is_scale_like(tensor.role)) return {.out = first};
  // A vector of scales has one a channel, or else one for each of the layers that were fused.
  const bool one_a_channel = layer.weight == nullptr || tensor.shape[first] == outputs_of(layer);
  return one_a_channel ? Axes{.out = first} : Axes{};
}

void shard(LayoutState& state, Slicer& slicer) {
  Sharder sharder(state, slicer);
  for (ConvertedTensor& tensor : state.tensors) sharder.share(tensor);
  slicer.check();
}

}  // namespace fst::plan
