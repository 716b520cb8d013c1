// The JSON files that people edit: configs, rules, manifests and benchmark results.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fst/error.hpp"

namespace fst {

constexpr unsigned json_depth_limit = 64;

/// A parsed value. Members keep their order, and numbers their spelling.
struct Json {
  enum class Type : std::uint8_t { null, boolean, number, string, array, object };

  Type type = Type::null;
  std::string key;          ///< if this is a member of an object
  std::string text;         ///< a string's contents, or another scalar as it was written
  std::vector<Json> items;  ///< an array's elements or an object's members

  [[nodiscard]] bool is(Type wanted) const { return type == wanted; }

  /// The last member with this key or, failing that, with this key in another letter case. Null if there is
  /// none, or if its value is null.
  [[nodiscard]] const Json* find(std::string_view name) const;

  [[nodiscard]] std::optional<std::uint64_t> as_unsigned() const;
  [[nodiscard]] std::optional<double> as_double() const;
  [[nodiscard]] std::optional<bool> as_bool() const;
};

/// Parses an object; anything else throws `failure`, naming `origin`. Python's NaN and Infinity are numbers.
Json parse_json(std::string_view text, std::string_view origin, Failure failure);

/// parse_json of read_text_file.
Json read_json_file(const std::string& path, std::uint64_t limit_bytes, Failure failure);

}  // namespace fst
