#pragma once

#include <algorithm>
#include <string_view>

#include "fst/options.hpp"
#include "sys/text.hpp"

namespace fst {

inline bool matches_any(std::span<const std::string> patterns, std::string_view name) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& pattern) { return glob_matches(pattern, name); });
}

/// Whether --include and --exclude choose a tensor.
inline bool is_selected(const Options& options, std::string_view name) {
  return (options.include.empty() || matches_any(options.include, name)) &&
         !matches_any(options.exclude, name);
}

}  // namespace fst
