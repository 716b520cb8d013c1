// The JSON files that people edit: configs, rules, manifests and benchmark results.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fst/error.hpp"

namespace fst {

constexpr unsigned json_depth_limit = 64;

/// A parsed value takes about 100 bytes however short its text, so a file's size is no useful bound.
constexpr std::size_t json_value_limit = 2'000'000;

/// A parsed value. Members keep their order, and numbers their spelling.
struct Json {
  /// `bulk` is a long array of tiny values in a large document. It is kept as its text, and has no items.
  enum class Type : std::uint8_t { null, boolean, number, string, array, object, bulk };

  Type type = Type::null;
  std::string key;          ///< if this is a member of an object
  std::string text;         ///< a string's contents, or another scalar as it was written
  std::vector<Json> items;  ///< an array's elements or an object's members

  [[nodiscard]] bool is(Type wanted) const { return type == wanted; }

  /// The last member with this key or, failing that, with this key in another letter case. Null if there is
  /// none, or if its value is null. Throws Error (checkpoint) if it is bulk, which must not pass for empty.
  [[nodiscard]] const Json* find(std::string_view name) const;

  [[nodiscard]] std::optional<std::uint64_t> as_unsigned() const;
  [[nodiscard]] std::optional<double> as_double() const;
  [[nodiscard]] std::optional<bool> as_bool() const;
};

/// Parses an object; anything else throws `failure`, naming `origin`. Python's NaN and Infinity are numbers.
Json parse_json(std::string_view text, std::string_view origin, Failure failure);

Json parse_json_with_comments(std::string_view text, std::string_view origin, Failure failure);

/// parse_json of read_text_file.
Json read_json_file(const std::string& path, std::uint64_t limit_bytes, Failure failure);

/// An array in a document's root whose items are handed over one at a time, and stay out of the result.
struct JsonList {
  std::string_view key;  ///< in lower case
  std::function<void(const Json& item)> take;
};

/// As parse_json, but the list may have any length.
Json parse_json_list(std::string_view text, std::string_view origin, Failure failure, const JsonList& list);

/// parse_json_list of a file of any size, which is read a piece at a time.
Json read_json_list(const std::string& path, Failure failure, const JsonList& list);

}  // namespace fst
