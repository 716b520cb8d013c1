#include "sys/json.hpp"

#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>
#include <simdjson.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// Collects what RapidJSON's parser finds. RapidJSON's own tree can't be used, because it forgets how a
/// number was spelled, and --save copies a config's numbers as they are.
struct JsonBuilder : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, JsonBuilder> {
  std::vector<Json> open = std::vector<Json>(1);  ///< a holder for the root, then each unclosed container
  std::string key;

  // NOLINTBEGIN(readability-identifier-naming): RapidJSON calls these, and stops when one gives false
  bool Null() { return add(Json::Type::null, "null"); }
  bool Bool(bool value) { return add(Json::Type::boolean, value ? "true" : "false"); }
  bool RawNumber(const char* text, unsigned size, bool) { return add(Json::Type::number, {text, size}); }
  // Checking after the escapes are undone also catches half of a surrogate pair.
  bool String(const char* text, unsigned size, bool) {
    return simdjson::validate_utf8(text, size) && add(Json::Type::string, {text, size});
  }
  bool Key(const char* text, unsigned size, bool) { return simdjson::validate_utf8(key.assign(text, size)); }
  bool StartObject() { return begin(Json::Type::object); }
  bool StartArray() { return begin(Json::Type::array); }
  bool EndObject(unsigned) { return end(); }
  bool EndArray(unsigned) { return end(); }
  // NOLINTEND(readability-identifier-naming)

  [[nodiscard]] bool is_too_deep() const { return open.size() - 1 > json_depth_limit; }

  bool add(Json::Type type, std::string_view text) {
    open.back().items.push_back({type, std::exchange(key, {}), std::string(text)});
    return true;
  }

  bool begin(Json::Type type) {
    open.push_back({type, std::exchange(key, {})});
    return !is_too_deep();
  }

  bool end() {
    open[open.size() - 2].items.push_back(std::move(open.back()));
    open.pop_back();
    return true;
  }
};

}  // namespace

const Json* Json::find(std::string_view name) const {
  if (type != Type::object) return nullptr;
  const Json* found = nullptr;
  for (const Json& member : items) {
    const bool alike = member.key.size() == name.size() && lower(member.key) == lower(name);
    if (member.key == name || (alike && (found == nullptr || found->key != name))) found = &member;
  }
  return found != nullptr && !found->is(Type::null) ? found : nullptr;
}

std::optional<std::uint64_t> Json::as_unsigned() const {
  return type == Type::number ? parse_unsigned(text) : std::nullopt;
}

std::optional<double> Json::as_double() const {
  double value = 0;
  if (type != Type::number) return std::nullopt;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) return std::nullopt;
  return value;
}

std::optional<bool> Json::as_bool() const {
  return type == Type::boolean ? std::optional(text == "true") : std::nullopt;
}

Json parse_json(std::string_view text, std::string_view origin, Failure failure) {
  if (!trim(text).starts_with('{')) {
    fail(failure, "{} is {}. Restore it, or download it again.", printable(origin),
         trim(text).empty() ? "empty"
                            : "not a JSON object: it starts with " + quote(trim(text).substr(0, 40)));
  }
  JsonBuilder builder;
  rapidjson::MemoryStream stream(text.data(), text.size());
  constexpr unsigned flags = rapidjson::kParseNanAndInfFlag | rapidjson::kParseNumbersAsStringsFlag;
  rapidjson::ParseResult result = rapidjson::Reader().Parse<flags>(stream, builder);
  // RapidJSON takes a NUL byte for the end of the text.
  if (!result.IsError() && stream.Tell() < text.size())
    result.Set(rapidjson::kParseErrorDocumentRootNotSingular, stream.Tell());
  if (!result.IsError()) return std::move(builder.open[0].items[0]);

  if (builder.is_too_deep()) {
    fail(failure, "{} nests deeper than the limit of {} levels. Check that it is the right file.",
         printable(origin), json_depth_limit);
  }
  const bool bad_string = result.Code() == rapidjson::kParseErrorTermination;
  fail(failure, "{} is not valid JSON near line {} ({}). Mend it, or download it again.", printable(origin),
       1 + std::ranges::count(text.substr(0, result.Offset()), '\n'),
       rapidjson::GetParseError_En(bad_string ? rapidjson::kParseErrorStringInvalidEncoding : result.Code()));
}

Json read_json_file(const std::string& path, std::uint64_t limit_bytes, Failure failure) {
  return parse_json(read_text_file(path, limit_bytes, failure), path, failure);
}

}  // namespace fst
