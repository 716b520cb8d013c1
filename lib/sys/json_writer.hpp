#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "sys/json.hpp"

namespace fst {

/// Writes JSON in one pass. Containers nested up to `expanded_depth` get a line an item; deeper ones one
/// line.
class JsonWriter {
 public:
  explicit JsonWriter(std::size_t expanded_depth) : expanded_depth_(expanded_depth) {}

  JsonWriter& begin_object() { return open('{', '}'); }
  JsonWriter& begin_array() { return open('[', ']'); }
  JsonWriter& end();
  JsonWriter& key(std::string_view name);

  JsonWriter& null() { return literal("null"); }
  JsonWriter& value(std::string_view text);
  JsonWriter& value(double number);  ///< null unless finite
  JsonWriter& value(const Json& json);
  template <std::integral T>
  JsonWriter& value(T number) {
    if constexpr (std::same_as<T, bool>) return literal(number ? "true" : "false");
    return literal(std::to_string(number));
  }
  template <class T>
  JsonWriter& value(const std::optional<T>& maybe) {
    return maybe ? value(*maybe) : null();
  }
  template <std::ranges::range Range>
    requires(!std::convertible_to<Range, std::string_view>)
  JsonWriter& value(const Range& range) {
    begin_array();
    for (const auto& item : range) value(item);
    return end();
  }

  template <class T>
  JsonWriter& field(std::string_view name, const T& content) {
    return key(name).value(content);
  }

  /// Closes what is still open and gives up the text, which ends in a newline.
  std::string finish();

 private:
  JsonWriter& open(char opener, char closer);
  JsonWriter& literal(std::string_view text);
  void break_line(std::size_t depth);

  std::size_t expanded_depth_;
  std::string out_;
  std::vector<char> closers_;
  bool first_ = true;
  bool after_key_ = false;
};

}  // namespace fst
