#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>

#include "sys/json.hpp"

namespace fst {

/// Writes JSON in one pass, with RapidJSON. In containers nested up to `expanded_depth`, each item gets a
/// line of its own. A deeper container is written on one line.
class JsonWriter {
 public:
  explicit JsonWriter(std::size_t expanded_depth);
  ~JsonWriter();

  JsonWriter& begin_object();
  JsonWriter& begin_array();
  JsonWriter& end();
  JsonWriter& key(std::string_view name) { return value(name); }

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

  /// Gives up the text so far, so that a long document needn't be held whole.
  std::string take();

  /// Closes what is still open and gives up the text, which ends in a newline.
  std::string finish();

 private:
  class Printer;

  JsonWriter& literal(std::string_view text);

  std::unique_ptr<Printer> printer_;
};

}  // namespace fst
