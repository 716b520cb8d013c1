// Sharding rules: the built-in ones and a user's, which share one format (see docs/sharding.md).
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plan/sizes.hpp"
#include "sys/json.hpp"

namespace fst::plan {

using Components = std::span<const std::string_view>;

/// Splits a name at its dots into `storage`, which callers reuse because there may be a million names.
Components components_of(std::string_view name, std::vector<std::string_view>& storage);

/// Dotted components that a name ends with. "*" is any one, "#" a number, and a last "**" any remainder.
class Pattern {
 public:
  explicit Pattern(std::string_view text);

  [[nodiscard]] bool matches(Components name) const;
  /// Whether it tells one number from another.
  [[nodiscard]] bool names_a_number() const;

 private:
  [[nodiscard]] bool ends(Components name) const;

  std::vector<std::string> components_;
  bool subtree_ = false;
};

bool any_matches(std::span<const Pattern> patterns, Components name);

enum class Split : std::uint8_t { unknown, column, row, vocabulary, replicate };
enum class Experts : std::uint8_t { none, numbered, stacked };
enum class Origin : std::uint8_t { user, family, common };

/// A stretch of a dimension that is shared out on its own, such as the K of a fused QKV.
struct Segment {
  enum class Unit : std::uint8_t { share, heads, kv_heads, intermediate, vocabulary, experts };

  Unit unit = Unit::share;
  std::uint64_t size = 1;  ///< of a share, relative to the other segments
  Formula count;           ///< of heads, or the intermediate size
  Formula head_size;       ///< if given, the layer's shape must bear it out
};

struct Rule {
  std::vector<Pattern> layers;   ///< each covers a weight with its bias, scales and so on
  std::vector<Pattern> tensors;  ///< each covers one of those companions alone
  std::string label;             ///< the first pattern
  Origin origin = Origin::user;
  Split split = Split::unknown;
  std::vector<Segment> segments;
  Experts experts = Experts::none;
  Formula size;  ///< if given, the number of values that a replicated tensor must have
  bool in_out = false;
  bool either_way = false;  ///< the model's hidden size has yet to settle in_out
  bool squeezed = false;    ///< dimensions of 1 may come before the one that is cut
  bool bias_on_first_rank = false;
  std::optional<bool> linear;
  std::string refusal;  ///< why the layer must not be split, if that is so
};

struct Fusion {
  std::string into;
  std::vector<std::string> from;
  bool experts = false;
};

struct VllmRules {
  std::vector<Fusion> fusions;
  std::vector<Pattern> skip;
  std::vector<Pattern> skip_if_tied;
  std::vector<Pattern> refuse;
  std::vector<std::pair<std::string, std::string>> renames;
  std::string prefix;
};

/// Rules in order of precedence.
struct RuleSet {
  std::vector<Rule> rules;
  std::vector<SizeDefinition> sizes;
  VllmRules vllm;
  std::string family;   ///< the model_type that a user's rules take the model for
  bool checked = true;  ///< if not, it has the rules of release 0.1, and nothing confirms that they fit
  bool knows_family = false;

  /// Appends a rules document, and gives a digest of its meaning. Throws Error (usage), naming `source`.
  std::string add(const Json& document, std::string_view source, Origin origin = Origin::user);

  /// Appends the rules of the model's family, if it is known, and the common ones.
  void add_builtin(const ModelConfig& config);

  /// The first that matches a layer's name, or null.
  [[nodiscard]] const Rule* rule_of(Components layer) const;
};

}  // namespace fst::plan
