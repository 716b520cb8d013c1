#include "plan/selection.hpp"

#include <algorithm>

#include "sys/text.hpp"

namespace fst {

NamePatterns::NamePatterns(std::span<const std::string> patterns, Syntax syntax) : patterns_(patterns) {
  for (const std::string& pattern : patterns) {
    if (syntax == Syntax::exact || pattern.find_first_of("*?[\\") == std::string::npos) {
      literals_.insert(pattern);
    } else {
      globs_.push_back(&pattern);
    }
  }
}

bool NamePatterns::matches(std::string_view name) const {
  return literals_.contains(name) ||
         std::ranges::any_of(globs_, [&](const std::string* glob) { return glob_matches(*glob, name); });
}

std::vector<std::string_view> NamePatterns::unmatched(std::span<const std::string_view> names) const {
  std::unordered_set<std::string_view> unseen = literals_;
  for (const std::string_view name : names) unseen.erase(name);
  for (const std::string* glob : globs_) {
    if (std::ranges::none_of(names, [&](std::string_view name) { return glob_matches(*glob, name); }))
      unseen.insert(*glob);
  }
  std::vector<std::string_view> in_order;
  for (const std::string& pattern : patterns_) {
    if (unseen.contains(pattern)) in_order.emplace_back(pattern);
  }
  return in_order;
}

Selection::Selection(const Options& options) {
  if (!options.include.empty()) include.emplace(options.include, NamePatterns::Syntax::glob);
  if (!options.exclude.empty()) exclude.emplace(options.exclude, NamePatterns::Syntax::glob);
  if (options.names) names.emplace(*options.names, NamePatterns::Syntax::exact);
}

bool Selection::chooses(std::string_view name, std::string_view fused_name) const {
  const auto matches = [&](const NamePatterns& patterns) {
    return patterns.matches(name) || (fused_name != name && patterns.matches(fused_name));
  };
  return (!names || matches(*names)) && (!include || matches(*include)) && !(exclude && matches(*exclude));
}

}  // namespace fst
