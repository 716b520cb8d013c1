// Head counts and the like, which rules give as formulas over the model's config (see docs/sharding.md).
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plan/model_config.hpp"

namespace fst::plan {

/// Numbers, keys of the config and names of sizes, joined by +, * and /.
struct Formula {
  struct Operand {
    char operation = '+';  ///< what joins it to those before
    std::string name;      ///< empty for a number
    std::uint64_t number = 0;
  };

  std::string text;  ///< with one space around each operation; empty if there is no formula
  std::vector<Operand> operands;

  /// Nothing if the text is no formula.
  static std::optional<Formula> parse(std::string_view text);
};

/// One way to work out a named size. Of those with one name, the first that applies and has a value counts.
struct SizeDefinition {
  std::string name;
  Formula formula;
  std::vector<std::pair<std::string, std::string>> conditions;  ///< keys of the config, and their values
  std::string layer_list;  ///< the key of a list that must hold the layer's number, counted from 1
  std::string module;      ///< a component that the tensor's name must have
};

/// The sizes of the layer that a tensor lies in.
class Sizes {
 public:
  /// With an empty name, they are the whole model's.
  Sizes(std::span<const SizeDefinition> definitions, const ModelConfig& config, std::string_view tensor);

  /// Nothing if the config lacks a key, or if a division leaves a remainder.
  [[nodiscard]] std::optional<std::uint64_t> of(const Formula& formula) const;
  [[nodiscard]] std::optional<std::uint64_t> of(std::string_view name) const;

  /// Whether any size, of any layer, is worked out from this key of the config.
  [[nodiscard]] bool use(std::string_view key) const;

  /// For messages: the formula, or the config's usual key if it only names a size.
  [[nodiscard]] std::string_view spelling(const Formula& formula) const;

 private:
  [[nodiscard]] bool applies(const SizeDefinition& definition) const;
  std::optional<std::uint64_t> evaluate(const Formula& formula, unsigned& steps) const;
  std::optional<std::uint64_t> look_up(std::string_view name, unsigned& steps) const;

  std::span<const SizeDefinition> definitions_;
  const ModelConfig& config_;
  std::string_view tensor_;
  std::optional<std::uint64_t> layer_;
};

}  // namespace fst::plan
