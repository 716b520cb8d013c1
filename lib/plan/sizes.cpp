#include "plan/sizes.hpp"

#include <algorithm>
#include <cctype>

#include "plan/layers.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst::plan {
namespace {

constexpr std::uint64_t size_limit = 1 << 24;
constexpr std::size_t operand_limit = 16;
constexpr unsigned look_up_limit = 256;

bool is_key_character(char character) {
  return std::isalnum(static_cast<unsigned char>(character)) != 0 || character == '_' || character == '.';
}

}  // namespace

std::optional<Formula> Formula::parse(std::string_view text) {
  Formula formula;
  for (char operation = '+'; formula.operands.size() < operand_limit;) {
    const std::size_t end = text.find_first_of("+*/");
    const std::string word = lower(trim(text.substr(0, end)));
    const auto number = parse_unsigned(word);
    if (word.empty() || !std::ranges::all_of(word, is_key_character)) break;
    if (number && (*number == 0 || *number > size_limit)) break;
    formula.text += formula.operands.empty() ? word : fmt::format(" {} {}", operation, word);
    formula.operands.push_back({operation, number ? "" : word, number.value_or(0)});
    if (end == std::string_view::npos) return formula;
    operation = text[end];
    text.remove_prefix(end + 1);
  }
  return std::nullopt;
}

Sizes::Sizes(std::span<const SizeDefinition> definitions, const ModelConfig& config, std::string_view tensor)
    : definitions_(definitions),
      config_(config),
      tensor_(tensor),
      layer_(parse_unsigned(first_number_in(tensor))) {}

std::optional<std::uint64_t> Sizes::of(const Formula& formula) const {
  unsigned steps = 0;
  return formula.operands.empty() ? std::nullopt : evaluate(formula, steps);
}

std::optional<std::uint64_t> Sizes::of(std::string_view name) const {
  unsigned steps = 0;
  return look_up(name, steps);
}

bool Sizes::use(std::string_view key) const {
  return std::ranges::any_of(definitions_, [&](const SizeDefinition& definition) {
    return std::ranges::count(definition.formula.operands, key, &Formula::Operand::name) > 0;
  });
}

std::string_view Sizes::spelling(const Formula& formula) const {
  const auto found = std::ranges::find_if(definitions_, [&](const SizeDefinition& definition) {
    return definition.name == formula.text && applies(definition) &&
           !definition.formula.text.ends_with("_per_layer");
  });
  return found == definitions_.end() ? formula.text : found->formula.text;
}

bool Sizes::applies(const SizeDefinition& definition) const {
  if (!definition.module.empty() && std::ranges::count(split(tensor_, '.'), definition.module) == 0)
    return false;
  if (!definition.layer_list.empty() && !(layer_ && config_.lists(definition.layer_list, *layer_ + 1)))
    return false;
  return std::ranges::all_of(definition.conditions, [&](const auto& condition) {
    return config_.word(condition.first, layer_) == condition.second;
  });
}

// NOLINTNEXTLINE(misc-no-recursion): look_up counts the steps.
std::optional<std::uint64_t> Sizes::evaluate(const Formula& formula, unsigned& steps) const {
  std::uint64_t sum = 0;
  std::uint64_t term = 0;
  for (const auto& [operation, name, number] : formula.operands) {
    // A part of a sum may be absent, as the rotary part of a head is in some models.
    if (operation == '+' && term > 0 && !name.empty() && config_.word(name, layer_) == "0") {
      sum += std::exchange(term, 0);
      continue;
    }
    const auto value = name.empty() ? number : look_up(name, steps);
    if (!value || (operation == '/' && term % *value != 0)) return std::nullopt;
    if (operation == '+') {
      sum += std::exchange(term, *value);
    } else {
      term = operation == '*' ? term * *value : term / *value;
    }
    if (sum + term > size_limit) {
      fail(Failure::checkpoint, "The model's config makes {} more than the limit of {}. Mend the config.",
           quote(formula.text), size_limit);
    }
  }
  return sum + term;
}

// NOLINTNEXTLINE(misc-no-recursion)
std::optional<std::uint64_t> Sizes::look_up(std::string_view name, unsigned& steps) const {
  if (++steps > look_up_limit) {
    fail(Failure::usage,
         "The rules define the size {} in a circle. Give a size a name that is no key of the config.",
         quote(name));
  }
  bool defined = false;
  for (const SizeDefinition& definition : definitions_) {
    if (definition.name != name) continue;
    defined = true;
    if (!applies(definition)) continue;
    if (const auto value = evaluate(definition.formula, steps)) return value;
  }
  // A DeepSeek without latent attention, such as DeepSeek-OCR, gives the sizes of its latent heads as 0.
  const bool switched_off = name.ends_with("_head_dim") && config_.word(name, layer_) == "0";
  return defined || switched_off ? std::nullopt : config_.count(name, layer_);
}

}  // namespace fst::plan
