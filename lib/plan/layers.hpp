// A layer is a weight with its companions: bias, scales, zero points and so on. One rule covers them all.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "plan/rules.hpp"

namespace fst::plan {

/// The order matters: weights, then ordinary parameters up to `factor`, then what quantisation adds, of which
/// those up to `zero_point` follow the weight's shape.
enum class Role : std::uint8_t {
  weight,   ///< also any tensor whose name says nothing else
  packed,   ///< a weight with several values an element, [out, in]
  qweight,  ///< the same from GPTQ or AWQ, [in, out]
  bias,
  factor,  ///< named like a scale, but an ordinary parameter, as its weight isn't quantised
  scale,
  zero_point,
  group_index,
  input_scale,
  input_zero_point,
  global_scale,  ///< a second level, above the scales
  cache_scale,
  shape,
  opaque,  ///< state of a format that can't be cut
};

constexpr bool is_weight(Role role) { return role <= Role::qweight; }

constexpr bool is_float(DType type) {
  return type == DType::f64 || type == DType::f32 || type == DType::f16 || type == DType::bf16;
}

constexpr bool is_fp8(DType type) {
  return type == DType::f8_e4m3 || type == DType::f8_e5m2 || type == DType::f8_e4m3fnuz ||
         type == DType::f8_e5m2fnuz;
}

/// Whether an element of a weight of this type is one value. Formats pack theirs into wider or unsigned
/// types.
constexpr bool is_unpacked(DType type) { return is_float(type) || is_fp8(type) || type == DType::i8; }

/// A tensor's name taken apart: "a.b.weight_scale" and "a.b_weight_scale" both belong to the layer "a.b".
struct Leaf {
  std::string_view layer;
  Role role = Role::weight;
};

Leaf leaf_of(std::string_view name);

struct Layer {
  std::string_view name;
  const Rule* rule = nullptr;
  const SourceTensor* weight = nullptr;
  const SourceTensor* scale = nullptr;
  std::uint32_t roles = 0;  ///< a bit for each Role present
  bool several_scales = false;
  bool smooths = false;  ///< it is a factor for each input of the layer above it, whose rule it has
  std::optional<std::uint32_t> expert;  ///< its number, under a rule for numbered experts

  [[nodiscard]] bool has(Role role) const { return (roles >> static_cast<unsigned>(role) & 1) != 0; }
  [[nodiscard]] Experts experts() const { return rule == nullptr ? Experts::none : rule->experts; }
  /// Whether the weight and its scales have inputs first and outputs last.
  [[nodiscard]] bool in_out() const {
    return has(Role::qweight) || (rule != nullptr && rule->in_out && !has(Role::packed));
  }
};

/// Where a tensor of the catalog belongs.
struct Member {
  const Layer* layer = nullptr;
  const Rule* rule = nullptr;  ///< the layer's, unless an earlier rule names this very tensor
  Role role = Role::weight;
};

/// The last component of a name that is a number; empty if there is none.
std::string_view last_number_in(Components name);

/// The first such component, which numbers the model's layer.
std::string_view first_number_in(std::string_view name);

/// A name without its last component.
std::string_view parent_of(std::string_view name);

/// Every tensor counts here, chosen or not: a scale that --include leaves out still belongs to its weight.
class Layers {
 public:
  Layers(const Catalog& catalog, const RuleSet& rules);
  Layers(const Layers&) = delete;
  Layers& operator=(const Layers&) = delete;

  [[nodiscard]] const Member& of(std::size_t tensor) const { return members_[tensor]; }
  /// One more than the highest number that an expert has.
  [[nodiscard]] std::uint64_t numbered_experts() const { return numbered_experts_; }

 private:
  void group(const Catalog& catalog);
  void match(const Catalog& catalog, const RuleSet& rules);

  std::vector<Layer> layers_;
  std::vector<Member> members_;
  std::uint64_t numbered_experts_ = 0;
};

}  // namespace fst::plan
