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

bool is_stacked(const Item& item) { return item.rule != nullptr && item.rule->experts == Experts::stacked; }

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

  void share(Item& item) {
    if (state_.options.ep && item.layer->expert) {
      item.expert_ranks = slicer_.slice({&whole_experts(), experts_}, item.name, item.shape);
    } else if (state_.options.ep && is_stacked(item)) {
      const SourceTensor* weight = item.layer->weight;
      const bool one_an_expert = !item.shape.empty() && (weight == nullptr || weight->shape.empty() ||
                                                         item.shape[0] == weight->shape[0]);
      if (one_an_expert) cut_along(item, 0, {&whole_experts(), item.shape[0]});
    } else if (item.rule == nullptr || item.rule->split == Split::unknown) {
      if (item.shape.size() >= 2 && item.conversion != Conversion::make_scale) {
        state_.layout.unmatched_bytes += state_.catalog.tensors[item.source].bytes;
      }
    } else if (item.rule->split != Split::replicate) {
      split_by_rule(item);
    }
  }

 private:
  static const std::vector<Segment>& whole_experts() {
    static const std::vector<Segment> segments = {{Segment::Unit::experts}};
    return segments;
  }

  void split_by_rule(Item& item) {
    const Layer& layer = *item.layer;
    if (layer.has(Role::opaque) || (layer.has(Role::qweight) && kernel_layout_)) {
      fail(Failure::usage,
           "{} cannot be split: it is packed for one kernel (by bitsandbytes, or AWQ other than GEMM). Use "
           "another quantisation of the model. TP sizes that work: 1.",
           quote(item.name));
    }
    if (is_stacked(item) && is_weight(item.role) && item.shape.size() < 3) {
      fail(Failure::usage,
           "The rule {} calls {} {} a stack of experts, which has three dimensions. Give --rules.",
           quote(item.rule->label), quote(item.name), format_shape(item.shape));
    }
    const bool by_rows = item.rule->split == Split::row;
    item.first_rank_only = item.role == Role::bias && item.rule->bias_on_first_rank;
    const int axis = by_rows ? axes_of(item).in : axes_of(item).out;
    if (axis == no_axis) return;

    Cut cut{&item.rule->segments, item.shape[axis]};
    cut.unpacked = item.role == Role::weight && !by_rows;
    if (layer.has(Role::packed)) cut.group = mxfp4_group;
    if (is_scale_like(item.role) && item.rule == layer.rule) {
      // Scattered groups: any rank's inputs may belong to any of them.
      if (by_rows && layer.has(Role::group_index) && (reordered_ || !layer.has(Role::qweight))) return;
      if (!in_blocks(item, axis, cut) && cut.extent == 1) return;
    }
    if (item.rule->split == Split::vocabulary && cut.block == 1 && cut.extent > 0) {
      // Padding is counted in tokens, of which an entry may pack several.
      const std::uint64_t tokens = outputs_of(layer);
      if (tokens > cut.extent && tokens % cut.extent != 0) {
        fail(Failure::usage,
             "{} packs {} tokens unevenly into {} entries, so it can't be padded. Replicate it with --rules.",
             quote(item.name), tokens, cut.extent);
      }
      if (tokens > cut.extent) cut = {cut.segments, tokens, tokens / cut.extent};
    }
    cut_along(item, axis, cut);
  }

  /// Restates the cut of a layer's scales in its weight's values, because a last block may be partial.
  bool in_blocks(const Item& item, int axis, Cut& cut) const {
    const Layer& layer = *item.layer;
    if (layer.scale != &state_.catalog.tensors[item.source] || layer.weight == nullptr ||
        layer.weight->bytes == 0 || bits_of(layer.weight->dtype) != 8 || layer.weight->dtype == DType::u8 ||
        item.shape.size() != (is_stacked(item) ? 3U : 2U) ||
        item.shape.size() != layer.weight->shape.size()) {
      return false;
    }
    if (cut.extent == 1 && !format_block(layer, block_)) return false;
    cut.extent = layer.weight->shape[axis];
    cut.block = block_of(layer, block_)[axis + 2 - item.shape.size()];
    return true;
  }

  void cut_along(Item& item, int axis, Cut cut) {
    if (cut.extent == 0) return;
    if (bits_of(item.dtype) < 8) {
      cut.multiple =
          8 / std::gcd<std::uint64_t>(8, element_count(item.shape.subspan(axis + 1)) * bits_of(item.dtype));
    }
    item.axis = axis;
    item.slicing = slicer_.slice(cut, item.name, item.shape);
  }

  LayoutState& state_;
  Slicer& slicer_;
  std::optional<BlockSize> block_;
  bool reordered_;
  bool kernel_layout_;
  std::uint64_t experts_;
};

}  // namespace

Axes axes_of(const Item& item) {
  const Layer& layer = *item.layer;
  const int first = is_stacked(item) ? 1 : 0;
  const auto dimensions = static_cast<std::int64_t>(item.shape.size()) - first;
  const bool own_rule = item.rule != layer.rule;
  if (dimensions < 1) return {};
  if (item.role == Role::group_index) return {.in = first};
  if (item.role > Role::zero_point) return {};
  if (dimensions >= 2) {
    return (own_rule ? item.rule->in_out : layer.in_out()) ? Axes{first + 1, first} : Axes{first, first + 1};
  }
  if (own_rule || !is_scale_like(item.role)) return {.out = first};
  // A vector of scales has one a channel, or else one for each of the layers that were fused.
  const bool one_a_channel = layer.weight == nullptr || item.shape[first] == outputs_of(layer);
  return one_a_channel ? Axes{.out = first} : Axes{};
}

void shard(LayoutState& state, Slicer& slicer) {
  Sharder sharder(state, slicer);
  for (Item& item : state.items) sharder.share(item);
  slicer.check();
}

}  // namespace fst::plan
