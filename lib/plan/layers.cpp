#include "plan/layers.hpp"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst::plan {
namespace {

constexpr std::uint64_t expert_number_limit = 1 << 24;

struct KnownLeaf {
  std::string_view text;
  Role role;
  bool after_underscore;  ///< it may also end a component, as in w13_weight and down_proj_blocks
};

// A leaf comes before those that it ends with.
constexpr KnownLeaf known_leaves[] = {
    {"scale_weight", Role::scale, false},
    {"qscale_weight", Role::scale, false},
    {"weight", Role::weight, true},
    {"weight_scale_inv", Role::scale, true},
    {"weight_scale", Role::scale, true},
    {"bias", Role::bias, true},
    {"weight_packed", Role::packed, true},
    {"blocks", Role::packed, true},
    {"qweight", Role::qweight, true},
    {"qzeros", Role::zero_point, true},
    {"weight_zero_point", Role::zero_point, true},
    {"weight_g_idx", Role::group_index, true},
    {"g_idx", Role::group_index, true},
    {"weight_shape", Role::shape, true},
    {"input_scale", Role::input_scale, true},
    {"activation_scale", Role::input_scale, true},
    {"act_scale", Role::input_scale, false},
    {"scale_input", Role::input_scale, false},
    {"qscale_act", Role::input_scale, false},
    {"input_zero_point", Role::input_zero_point, true},
    {"weight_scale_2", Role::global_scale, true},
    {"weight_global_scale", Role::global_scale, true},
    {"input_global_scale", Role::global_scale, true},
    {"k_scale", Role::cache_scale, false},
    {"v_scale", Role::cache_scale, false},
    {"q_scale", Role::cache_scale, false},
    {"kv_scale", Role::cache_scale, false},
    {"prob_scale", Role::cache_scale, false},
    {"k_proj.output_scale", Role::cache_scale, false},
    {"v_proj.output_scale", Role::cache_scale, false},
    {"q_proj.output_scale", Role::cache_scale, false},
    {"prob_output_scale", Role::cache_scale, false},
    {"scale_inv", Role::scale, true},
    {"scales", Role::factor, true},
    {"scale", Role::factor, true},
    {"biases", Role::zero_point, false},
    {"weight.absmax", Role::opaque, false},
    {"weight.quant_map", Role::opaque, false},
    {"weight.nested_absmax", Role::opaque, false},
    {"weight.nested_quant_map", Role::opaque, false},
    {"SCB", Role::opaque, false},
};

/// What the name alone leaves open is settled by the types of the tensor and of its layer's weight.
Role settled_role(Role role, const SourceTensor& tensor, const Layer& layer) {
  const bool quantised = layer.weight != nullptr && !is_float(layer.weight->dtype);
  if (role == Role::factor && (quantised || !is_float(tensor.dtype))) return Role::scale;
  if (role == Role::factor && layer.weight == nullptr && tensor.name.ends_with(".scales")) return Role::scale;
  if (role == Role::zero_point && !quantised && tensor.name.ends_with("biases")) return Role::factor;
  if (role == Role::input_scale && layer.name.ends_with("_fake_quantizer")) return Role::cache_scale;
  return role;
}

bool is_number(std::string_view component) {
  return !component.empty() && component[0] >= '0' && component[0] <= '9' && parse_unsigned(component);
}

/// Tries the rules once for all the names that differ only in their numbers, as thousands of experts' do.
class RuleFinder {
 public:
  explicit RuleFinder(const RuleSet& rules)
      : rules_(rules), numbers_matter_(std::ranges::any_of(rules.rules, [](const Rule& rule) {
          return std::ranges::any_of(rule.layers, &Pattern::names_a_number);
        })) {}

  const Rule* find(Components name) {
    if (numbers_matter_) return rules_.rule_of(name);
    kind_.clear();
    for (const std::string_view component : name) kind_.append(is_number(component) ? "0" : component) += '.';
    if (const auto found = known_.find(kind_); found != known_.end()) return found->second;
    const Rule* rule = rules_.rule_of(name);
    if (known_.size() < kind_limit) known_.emplace(kind_, rule);
    return rule;
  }

 private:
  static constexpr std::size_t kind_limit = 4096;

  const RuleSet& rules_;
  bool numbers_matter_;
  std::string kind_;
  std::unordered_map<std::string, const Rule*> known_;
};

}  // namespace

Leaf leaf_of(std::string_view name) {
  for (const KnownLeaf& leaf : known_leaves) {
    if (name.size() < leaf.text.size() || name.back() != leaf.text.back() || !name.ends_with(leaf.text))
      continue;
    if (name.size() == leaf.text.size()) return {name.substr(0, 0), leaf.role};
    const std::size_t end = name.size() - leaf.text.size() - 1;
    if (name[end] == '.' || (name[end] == '_' && leaf.after_underscore))
      return {name.substr(0, end), leaf.role};
  }
  return {name, Role::weight};
}

std::string_view last_number_in(Components name) {
  const auto found = std::find_if(name.rbegin(), name.rend(),
                                  [](std::string_view component) { return parse_unsigned(component); });
  return found == name.rend() ? std::string_view() : *found;
}

std::string_view first_number_in(std::string_view name) {
  while (!name.empty()) {
    const std::string_view component = name.substr(0, name.find('.'));
    if (is_number(component)) return component;
    name.remove_prefix(std::min(component.size() + 1, name.size()));
  }
  return {};
}

std::string_view parent_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

Layers::Layers(const Catalog& catalog, const RuleSet& rules) {
  group(catalog);
  match(catalog, rules);
}

void Layers::group(const Catalog& catalog) {
  // Open addressing: a node a layer would cost more than the rest of planning.
  struct Slot {
    std::uint32_t layer_after = 0;  // 0 while free
    unsigned rank = 0;
  };
  const std::size_t count = catalog.tensors.size();
  std::vector<Slot> slots(std::bit_ceil(2 * count + 1));
  layers_.reserve(count);
  members_.reserve(count);
  for (const SourceTensor& tensor : catalog.tensors) {
    auto [name, role] = leaf_of(tensor.name);
    if (role == Role::packed && is_float(tensor.dtype)) role = Role::weight;
    std::size_t at = std::hash<std::string_view>()(name) + tensor.rank * 0x9e3779b9UL;
    const auto slot = [&]() -> Slot& { return slots[at & (slots.size() - 1)]; };
    const auto fits = [&](const Layer& layer) {
      return slot().rank == tensor.rank && layer.name == name &&
             !(is_weight(role) && layer.weight != nullptr);
    };
    while (slot().layer_after != 0 && !fits(layers_[slot().layer_after - 1])) ++at;
    if (slot().layer_after == 0) {
      layers_.push_back({name});
      slot() = {static_cast<std::uint32_t>(layers_.size()), tensor.rank};
    }
    Layer& layer = layers_[slot().layer_after - 1];
    if (is_weight(role)) layer.weight = &tensor;
    members_.push_back({&layer, nullptr, role});
  }
  for (std::size_t index = 0; index < count; ++index) {
    Member& member = members_[index];
    Layer& layer = layers_[member.layer - layers_.data()];
    member.role = settled_role(member.role, catalog.tensors[index], layer);
    layer.roles |= 1U << static_cast<unsigned>(member.role);
    if (member.role != Role::scale) continue;
    layer.several_scales |= layer.scale != nullptr;
    layer.scale = &catalog.tensors[index];
  }
}

void Layers::match(const Catalog& catalog, const RuleSet& rules) {
  if (rules.rules.empty()) return;
  std::vector<std::string_view> storage;
  RuleFinder finder(rules);
  for (Layer& layer : layers_) {
    Components name = components_of(layer.name, storage);
    const Rule* rule = finder.find(name);
    if (rule == nullptr && rules.checked && name.back() == "pre_quant" && layer.weight == nullptr) {
      layer.smooths = true;
      name = name.first(name.size() - 1);
      rule = finder.find(name);
    }
    if (rule == nullptr) continue;
    layer.rule = rule;
    if (rule->experts != Experts::numbered) continue;
    const auto number = parse_unsigned(last_number_in(name));
    if (!number || *number >= expert_number_limit) {
      fail(Failure::usage, "The rule {} calls {} a numbered expert, but its name has no number below {}.",
           quote(rule->label), quote(layer.name), expert_number_limit);
    }
    layer.expert = static_cast<std::uint32_t>(*number);
    numbered_experts_ = std::max(numbered_experts_, *number + 1);
  }
  for (Member& member : members_) member.rule = member.layer->rule;
  for (const Rule& rule : rules.rules) {
    for (std::size_t index = 0; !rule.tensors.empty() && index < members_.size(); ++index) {
      const Rule*& best = members_[index].rule;
      if (best != nullptr && best <= &rule) continue;
      if (any_matches(rule.tensors, components_of(catalog.tensors[index].name, storage))) best = &rule;
    }
  }
}

}  // namespace fst::plan
