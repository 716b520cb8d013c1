// Lists in messages.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "sys/text.hpp"

namespace fst {

/// More than any real checkpoint has files, so all that are missing are listed.
constexpr std::size_t most_missing_shown = 4096;

/// The first few of these names from a file or folder, made printable.
inline std::string list_names(std::vector<std::string> names) {
  constexpr std::size_t most = 8;
  for (std::size_t i = 0; i < std::min(most, names.size()); ++i) names[i] = quote(names[i]);
  return join(names, ", ", most);
}

/// An indented line for each of the first of these printable items.
inline std::string list_lines(std::span<const std::string> items, std::size_t most) {
  return "\n  " + join(items, "\n  ", most);
}

/// The same for missing files. The search for them stops just past the limit, so the rest can't be counted.
inline std::string list_lines(std::span<const std::string> items) {
  const auto shown = items.first(std::min(items.size(), most_missing_shown));
  return list_lines(shown, shown.size()) + (shown.size() < items.size() ? "\n  and more" : "");
}

}  // namespace fst
