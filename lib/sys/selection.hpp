#pragma once

#include <algorithm>
#include <string_view>

#include "fst/options.hpp"
#include "sys/text.hpp"

namespace fst {

/// Whether --include and --exclude choose a tensor.
inline bool is_selected(const Options& options, std::string_view name) {
  const auto matches = [&](const std::string& pattern) { return glob_matches(pattern, name); };
  return (options.include.empty() || std::ranges::any_of(options.include, matches)) &&
         std::ranges::none_of(options.exclude, matches);
}

}  // namespace fst
