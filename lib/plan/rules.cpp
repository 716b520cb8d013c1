#include "plan/rules.hpp"

#include <algorithm>
#include <initializer_list>

#include "ops/crc.hpp"
#include "plan/layers.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst::plan {
namespace {

constexpr std::uint64_t rules_version = 1;
constexpr std::size_t name_limit = 4096;  // every layer is tried against every pattern
constexpr std::size_t list_limit = 16;
constexpr std::uint64_t segment_size_limit = 1 << 24;

using Words = std::initializer_list<std::string_view>;

std::string list_of(Words words) { return join(std::vector<std::string>(words.begin(), words.end())); }

/// Reads one document. What it accepts goes into a digest, which layout, letter case and comments don't
/// change.
class RulesReader {
 public:
  RulesReader(RuleSet& set, std::string_view source, Origin origin)
      : set_(set), source_(source), origin_(origin) {}

  std::string read(const Json& document) {
    const Json* version = document.find("version");
    if (version != nullptr && version->as_double() > static_cast<double>(rules_version)) {
      refuse(fmt::format("it is of version {}, and this release reads version {}; upgrade fst", version->text,
                         rules_version));
    }
    if (version != nullptr && version->as_double() != static_cast<double>(rules_version)) {
      refuse(fmt::format("\"version\" must be the number {}", rules_version));
    }
    expect_keys(document, {"version", "model_types", "family", "sizes", "rules", "vllm"});
    if (std::ranges::none_of(Words{"family", "sizes", "rules", "vllm"},
                             [&](std::string_view key) { return document.find(key) != nullptr; })) {
      refuse("it has no \"rules\"");
    }
    if (const Json* family = document.find("family")) set_.family = name(*family, "family");
    std::size_t number = 0;
    for (const Json& rule : list(document, "rules")) {
      place_ = fmt::format(", rule {}", ++number);
      set_.rules.push_back(read_rule(rule));
    }
    place_ = ", \"sizes\"";
    if (const Json* sizes = document.find("sizes")) read_sizes(*sizes);
    place_ = ", \"vllm\"";
    if (const Json* vllm = document.find("vllm")) read_vllm(*vllm);
    const auto bytes = std::as_bytes(std::span(meaning_));
    return fmt::format("{:08x}", crc_finish(crc_extend(0, bytes), bytes.size()));
  }

 private:
  [[noreturn]] void refuse(std::string_view cause) const {
    fail(Failure::usage, "{}{}: {}. The format is in docs/sharding.md.", printable(source_), place_, cause);
  }

  void record(std::string_view key, std::string_view value) {
    meaning_ += fmt::format("{}={}\n", key, value);
  }

  void expect_keys(const Json& object, Words known) const {
    if (!object.is(Json::Type::object)) refuse("it must be an object, in braces");
    std::vector<std::string> seen;
    for (const Json& member : object.items) {
      const std::string key = lower(member.key);
      if (key == "comment") continue;
      if (std::ranges::count(known, key) == 0) {
        refuse(fmt::format("the key {} is unknown; use {} or comment", quote(member.key), list_of(known)));
      }
      if (std::ranges::count(seen, key) > 0) refuse(fmt::format("the key {} is repeated", quote(member.key)));
      seen.push_back(key);
    }
  }

  /// One value may stand for a list of one.
  static std::span<const Json> list(const Json& object, std::string_view key) {
    const Json* value = object.find(key);
    if (value == nullptr) return {};
    return value->is(Json::Type::array) ? std::span(value->items) : std::span(value, 1);
  }

  void count_name() {
    if (++names_ > name_limit)
      refuse(fmt::format("the file has more than the limit of {} names", name_limit));
  }

  std::string name(const Json& value, std::string_view key) {
    const std::string_view text = trim(value.text);
    if (!value.is(Json::Type::string) || text.empty())
      refuse(fmt::format("\"{}\" takes names, in quotes", key));
    count_name();
    record(key, text);
    return std::string(text);
  }

  std::string pattern(const Json& value, std::string_view key) {
    std::string text = name(value, key);
    const auto components = split(text, '.');
    for (const std::string_view& component : components) {
      const bool wildcard =
          component == "*" || component == "#" || (component == "**" && &component == &components.back());
      if (wildcard || (!component.empty() && component.find_first_of("*#?[\\$^|") == std::string_view::npos))
        continue;
      refuse(fmt::format("{} is not made of whole dotted components, * (any one), # (a number) and a last **",
                         quote(text)));
    }
    return text;
  }

  std::size_t keyword(const Json& value, std::string_view key, Words words) {
    const auto* found = std::ranges::find(words, lower(trim(value.text)));
    if (found == words.end()) {
      refuse(fmt::format("\"{}\" cannot be {}; choose from {}", key, quote(value.text), list_of(words)));
    }
    record(key, *found);
    return found - words.begin();
  }

  /// The position in `words` counted from 1, or 0 if the key is absent.
  std::size_t choice(const Json& object, std::string_view key, Words words) {
    const Json* value = object.find(key);
    return value == nullptr ? 0 : 1 + keyword(*value, key, words);
  }

  Formula formula(const Json& value, std::string_view key) {
    const auto parsed = Formula::parse(value.text);
    if (!parsed) {
      refuse(fmt::format("\"{}\" takes up to 16 whole numbers and keys of the config, joined by +, * and /",
                         printable(key)));
    }
    count_name();
    record(key, parsed->text);
    return *parsed;
  }

  void read_sizes(const Json& sizes) {
    if (!sizes.is(Json::Type::object)) refuse("it must be an object, in braces");
    for (const Json& size : sizes.items) {
      if (lower(size.key) == "comment") continue;
      for (const Json& way : list(sizes, size.key)) set_.sizes.push_back(read_size(lower(size.key), way));
    }
  }

  SizeDefinition read_size(const std::string& size, const Json& way) {
    if (!way.is(Json::Type::object)) return {size, formula(way, size)};
    expect_keys(way, {"if", "in", "under", "then"});
    const Json* then = way.find("then");
    if (then == nullptr) refuse(fmt::format("a choice for {} has no \"then\"", quote(size)));
    SizeDefinition definition{size, formula(*then, size)};
    if (const Json* layers = way.find("in")) definition.layer_list = name(*layers, "in");
    if (const Json* module = way.find("under")) definition.module = name(*module, "under");
    const Json* conditions = way.find("if");
    if (conditions == nullptr) return definition;
    if (!conditions->is(Json::Type::object)) refuse("\"if\" must be an object, in braces");
    for (const Json& condition : conditions->items) {
      count_name();
      const auto& [key, value] =
          definition.conditions.emplace_back(lower(condition.key), lower(trim(condition.text)));
      record("if " + key, value);
    }
    return definition;
  }

  Segment read_heads(const Json& json) {
    expect_keys(json, {"heads", "kv_heads", "of"});
    const Json* heads = json.find("heads");
    const Json* repeatable = json.find("kv_heads");
    const Json* size = json.find("of");
    if ((heads == nullptr) == (repeatable == nullptr) || size == nullptr)
      refuse(R"(a segment in braces needs "of", and either "heads" or "kv_heads")");
    if (heads != nullptr) return {Segment::Unit::heads, 1, formula(*heads, "heads"), formula(*size, "of")};
    return {Segment::Unit::kv_heads, 1, formula(*repeatable, "kv_heads"), formula(*size, "of")};
  }

  std::vector<Segment> read_segments(const Json& rule) {
    std::vector<Segment> segments;
    for (const Json& value : list(rule, "segments")) {
      if (value.is(Json::Type::number)) {
        const std::uint64_t size = value.as_unsigned().value_or(0);
        if (size == 0 || size > segment_size_limit) {
          refuse(fmt::format("a segment's size must be a whole number from 1 to {}", segment_size_limit));
        }
        record("segments", value.text);
        segments.push_back({Segment::Unit::share, size});
      } else if (value.is(Json::Type::object)) {
        segments.push_back(read_heads(value));
      } else {
        const std::size_t unit = 1 + keyword(value, "segments", {"heads", "kv_heads", "intermediate"});
        segments.push_back(
            {static_cast<Segment::Unit>(unit), 1, Formula::parse(value.text).value_or(Formula())});
      }
    }
    if (segments.size() > list_limit) refuse(fmt::format("it has more than {} segments", list_limit));
    const auto family = [](const Segment& segment) {
      return segment.unit == Segment::Unit::kv_heads ? Segment::Unit::heads : segment.unit;
    };
    if (std::ranges::any_of(segments,
                            [&](const Segment& one) { return family(one) != family(segments[0]); })) {
      refuse("its segments must all be sizes, or all count heads, or all be intermediate");
    }
    return segments;
  }

  Rule read_rule(const Json& json) {
    expect_keys(json,
                {"match", "split", "segments", "size", "stored", "experts", "bias", "linear", "refuse"});
    record("rule", "");
    Rule rule{.origin = origin_};
    for (const Json& value : list(json, "match")) {
      const std::string text = pattern(value, "match");
      if (rule.label.empty()) rule.label = text;
      const Leaf leaf = leaf_of(text);
      if (is_weight(leaf.role) && !leaf.layer.empty()) {
        rule.layers.emplace_back(leaf.layer);
      } else {
        rule.tensors.emplace_back(text);
      }
    }
    if (rule.label.empty()) refuse("it has no \"match\"");
    rule.split = static_cast<Split>(choice(json, "split", {"column", "row", "vocabulary", "replicate"}));
    rule.experts = static_cast<Experts>(choice(json, "experts", {"numbered", "stacked"}));
    const std::size_t stored = choice(json, "stored", {"out_in", "in_out", "either", "squeezed"});
    rule.in_out = stored == 2;
    rule.either_way = stored == 3;
    rule.squeezed = stored == 4;
    rule.bias_on_first_rank = choice(json, "bias", {"whole", "first_rank"}) == 2;
    rule.segments = read_segments(json);
    const bool cuts = rule.split == Split::column || rule.split == Split::row;
    if (!cuts && !rule.segments.empty()) refuse("only a column or row split has \"segments\"");
    if (rule.bias_on_first_rank && rule.split != Split::row) refuse("only a row split has \"bias\"");
    if (rule.either_way && !(cuts && rule.experts == Experts::stacked))
      refuse("only a split of stacked experts may be stored either way");
    if (rule.squeezed && (rule.split != Split::column || rule.experts == Experts::stacked))
      refuse("only a column split, and not of stacked experts, may be squeezed");
    if (const Json* size = json.find("size")) {
      if (rule.split != Split::replicate) refuse("only a replicated layer has \"size\"");
      rule.size = formula(*size, "size");
    }
    if (const Json* reason = json.find("refuse")) rule.refusal = name(*reason, "refuse");
    if (rule.segments.empty()) {
      rule.segments.push_back({cuts ? Segment::Unit::share : Segment::Unit::vocabulary});
    }
    if (rule.split != Split::unknown) rule.linear = cuts;
    if (const std::size_t linear = choice(json, "linear", {"false", "true", "by_name"}))
      rule.linear = linear == 3 ? std::nullopt : std::optional(linear == 2);
    return rule;
  }

  void read_vllm(const Json& json) {
    expect_keys(json, {"fuse", "rename", "prefix", "skip", "skip_if_tied", "refuse"});
    VllmRules& vllm = set_.vllm;
    for (const Json& entry : list(json, "fuse")) {
      expect_keys(entry, {"into", "from", "experts"});
      const Json* into = entry.find("into");
      const auto from = list(entry, "from");
      if (into == nullptr || from.empty() || from.size() > list_limit) {
        refuse(fmt::format("each fusion needs \"into\", and 1 to {} names in \"from\"", list_limit));
      }
      Fusion fusion{name(*into, "into"), {}, choice(entry, "experts", {"false", "true"}) == 2};
      for (const Json& value : from) fusion.from.push_back(name(value, "from"));
      vllm.fusions.push_back(std::move(fusion));
    }
    if (const Json* renames = json.find("rename")) {
      if (!renames->is(Json::Type::object)) refuse("\"rename\" must be an object, in braces");
      for (const Json& member : renames->items) {
        record("renamed", member.key);
        vllm.renames.emplace_back(member.key, name(member, "rename"));
      }
    }
    const Json* prefix = json.find("prefix");
    if (prefix != nullptr && vllm.prefix.empty()) vllm.prefix = name(*prefix, "prefix");
    for (const auto& [key, patterns] :
         {std::pair{"skip", &vllm.skip}, {"skip_if_tied", &vllm.skip_if_tied}, {"refuse", &vllm.refuse}}) {
      for (const Json& value : list(json, key)) patterns->emplace_back(pattern(value, key));
    }
  }

  RuleSet& set_;
  std::string_view source_;
  Origin origin_;
  std::string place_;
  std::string meaning_;
  std::size_t names_ = 0;
};

}  // namespace

Components components_of(std::string_view name, std::vector<std::string_view>& storage) {
  storage.clear();
  for (std::size_t dot = 0; (dot = name.find('.')) != std::string_view::npos; name.remove_prefix(dot + 1)) {
    storage.emplace_back(name.data(), dot);
  }
  storage.push_back(name);
  return storage;
}

Pattern::Pattern(std::string_view text) {
  for (const std::string_view component : split(text, '.')) components_.emplace_back(component);
  subtree_ = components_.back() == "**";
  if (subtree_) components_.pop_back();
}

inline bool Pattern::ends(Components name) const {
  if (name.size() < components_.size()) return false;
  auto given = name.rbegin();
  for (auto wanted = components_.rbegin(); wanted != components_.rend(); ++wanted, ++given) {
    const char first = wanted->front();
    if (first != '*' && (first == '#' ? !parse_unsigned(*given) : *wanted != *given)) return false;
  }
  return true;
}

bool Pattern::matches(Components name) const {
  if (!subtree_) return ends(name);
  for (std::size_t length = components_.size(); length <= name.size(); ++length) {
    if (ends(name.first(length))) return true;
  }
  return false;
}

bool Pattern::names_a_number() const {
  return std::ranges::any_of(components_,
                             [](const std::string& one) { return parse_unsigned(one).has_value(); });
}

bool any_matches(std::span<const Pattern> patterns, Components name) {
  return std::ranges::any_of(patterns, [&](const Pattern& pattern) { return pattern.matches(name); });
}

std::string RuleSet::add(const Json& document, std::string_view source, Origin origin) {
  return RulesReader(*this, source, origin).read(document);
}

const Rule* RuleSet::rule_of(Components layer) const {
  const auto found =
      std::ranges::find_if(rules, [&](const Rule& rule) { return any_matches(rule.layers, layer); });
  return found == rules.end() ? nullptr : &*found;
}

}  // namespace fst::plan
