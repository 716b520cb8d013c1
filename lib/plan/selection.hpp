// Which tensors Options::include, Options::exclude and Options::names choose.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "fst/options.hpp"

namespace fst {

/// One option's list of patterns. Those without wildcards are hashed, so thousands cost no more than one.
class NamePatterns {
 public:
  enum class Syntax : std::uint8_t { glob, exact };

  /// The patterns must outlive this object.
  NamePatterns(std::span<const std::string> patterns, Syntax syntax);

  [[nodiscard]] bool matches(std::string_view name) const;

  /// The patterns that match none of these names, in their own order.
  [[nodiscard]] std::vector<std::string_view> unmatched(std::span<const std::string_view> names) const;

 private:
  std::span<const std::string> patterns_;
  std::unordered_set<std::string_view> literals_;
  std::vector<const std::string*> globs_;
};

struct Selection {
  /// The options must outlive this object.
  explicit Selection(const Options& options);

  [[nodiscard]] bool chooses_everything() const { return !include && !exclude && !names; }
  [[nodiscard]] bool excludes(std::string_view name) const { return exclude && exclude->matches(name); }
  [[nodiscard]] bool chooses(std::string_view name) const { return chooses(name, name); }

  /// For a tensor that becomes part of a fused one. Each option may mean it by either name.
  [[nodiscard]] bool chooses(std::string_view name, std::string_view fused_name) const;

  // Each is absent if its option was not given.
  std::optional<NamePatterns> include;
  std::optional<NamePatterns> exclude;
  std::optional<NamePatterns> names;
};

}  // namespace fst
