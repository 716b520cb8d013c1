#include "sys/json.hpp"

#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>
#include <simdjson.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// RapidJSON's input stream, over a text or a file. Its own for files would take a failed read for the end.
class JsonInput {
 public:
  using Ch = char;

  explicit JsonInput(std::string_view text) : whole_(text), ahead_(text) {}
  explicit JsonInput(const TextFile& text) : file_(&text.file), unread_(text.range) { refill(); }

  [[nodiscard]] std::string_view whole() const { return whole_; }  ///< empty for a file
  [[nodiscard]] std::string_view ahead() const {
    return ahead_;
  }  ///< a part of the rest, unless none is left
  [[nodiscard]] std::uint64_t line() const { return line_; }

  // NOLINTBEGIN(readability-identifier-naming): RapidJSON calls these, the last three only to parse in place
  [[nodiscard]] char Peek() const { return ahead_.empty() ? '\0' : ahead_[0]; }
  [[nodiscard]] std::size_t Tell() const { return taken_; }
  char Take() {
    if (ahead_.empty()) return '\0';
    const char c = ahead_[0];
    ahead_.remove_prefix(1);
    ++taken_;
    if (c == '\n') ++line_;
    if (ahead_.empty()) refill();
    return c;
  }
  static char* PutBegin() { return nullptr; }
  static void Put(char) {}
  static std::size_t PutEnd(char*) { return 0; }
  // NOLINTEND(readability-identifier-naming)

 private:
  void refill() {
    if (unread_.size() == 0) return;
    buffer_.resize(std::min(unread_.size(), 256 * KiB));
    file_->read(unread_.begin, std::as_writable_bytes(std::span(buffer_)));
    unread_.begin += buffer_.size();
    ahead_ = buffer_;
  }

  std::string_view whole_;
  std::string_view ahead_;
  std::size_t taken_ = 0;
  std::uint64_t line_ = 1;
  const File* file_ = nullptr;
  Range unread_;
  std::string buffer_;
};

/// Collects what RapidJSON's parser finds. RapidJSON's own tree can't be used, because it forgets how a
/// number was spelled, and --save copies a config's numbers as they are.
class JsonBuilder : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, JsonBuilder> {
 public:
  JsonBuilder(const JsonInput& input, const JsonList* list) : input_(input), list_(list) {}

  // NOLINTBEGIN(readability-identifier-naming): RapidJSON calls these, and stops when one gives false
  bool Null() { return add(Json::Type::null, "null"); }
  bool Bool(bool value) { return add(Json::Type::boolean, value ? "true" : "false"); }
  bool RawNumber(const char* text, unsigned size, bool) { return add(Json::Type::number, {text, size}); }
  // Checking after the escapes are undone also catches half of a surrogate pair.
  bool String(const char* text, unsigned size, bool) {
    return simdjson::validate_utf8(text, size) && add(Json::Type::string, {text, size});
  }
  bool Key(const char* text, unsigned size, bool) { return simdjson::validate_utf8(key_.assign(text, size)); }
  bool StartObject() { return begin(Json::Type::object); }
  bool StartArray() { return begin(Json::Type::array); }
  bool EndObject(unsigned) { return end(); }
  bool EndArray(unsigned) { return end(); }
  // NOLINTEND(readability-identifier-naming)

  [[nodiscard]] bool is_too_deep() const { return open_.size() - 1 > json_depth_limit; }
  [[nodiscard]] bool is_too_large() const { return values_ > json_value_limit; }
  Json take_root() { return std::move(open_[0].value.items[0]); }

 private:
  struct Container {
    Json value;
    std::size_t offset = 0;         ///< of its opening bracket
    std::size_t values_before = 0;  ///< that were held when it began
    bool is_in_bulk = false;        ///< or is bulk itself
    bool is_list = false;
  };

  bool add(Json::Type type, std::string_view text) {
    return attach({type, std::exchange(key_, {}), std::string(text)});
  }

  bool begin(Json::Type type) {
    const bool is_list =
        list_ != nullptr && open_.size() == 2 && type == Json::Type::array && lower(key_) == list_->key;
    open_.push_back(
        {{type, std::exchange(key_, {})}, input_.Tell() - 1, values_, open_.back().is_in_bulk, is_list});
    return !is_too_deep();
  }

  bool end() {
    Container closed = std::move(open_.back());
    open_.pop_back();
    if (closed.value.is(Json::Type::bulk))
      closed.value.text = input_.whole().substr(closed.offset, input_.Tell() - closed.offset);
    return attach(std::move(closed.value));
  }

  bool attach(Json&& value) {
    Container& parent = open_.back();
    if (parent.is_in_bulk) return true;
    if (parent.is_list) {
      list_->take(value);
      values_ = parent.values_before;
      return true;
    }
    parent.value.items.push_back(std::move(value));
    constexpr std::size_t values_always_parsed = 250'000;
    if (++values_ > values_always_parsed && list_ == nullptr) fold_bulk();
    return !is_too_large();
  }

  /// Drops the items of an unclosed array that would take many times the memory of their text. A list of
  /// layers' names, which is the one long array that planning reads, has longer values than that.
  void fold_bulk() {
    constexpr std::size_t fewest_values = 1024;
    constexpr std::size_t most_bytes_a_value = 12;
    auto bulk = std::ranges::find_if(open_, [&](const Container& open) {
      const std::size_t values = values_ - open.values_before;
      return open.value.is(Json::Type::array) && values >= fewest_values &&
             input_.Tell() - open.offset <= values * most_bytes_a_value;
    });
    if (bulk == open_.end()) return;
    bulk->value = {Json::Type::bulk, std::move(bulk->value.key)};
    values_ = bulk->values_before;
    for (; bulk != open_.end(); ++bulk) bulk->is_in_bulk = true;
  }

  const JsonInput& input_;
  const JsonList* list_;
  std::vector<Container> open_ =
      std::vector<Container>(1);  ///< a holder for the root, then each unclosed one
  std::string key_;
  std::size_t values_ = 0;  ///< that are held
};

template <unsigned MoreFlags = 0>
Json parse_input(JsonInput& input, std::string_view origin, Failure failure, const JsonList* list) {
  rapidjson::SkipWhitespace(input);
  if (input.Peek() != '{' && !(MoreFlags != 0 && input.Peek() == '/')) {
    const std::string_view start = trim(input.ahead()).substr(0, 40);
    fail(failure, "{} is {}. Restore it, or download it again.", printable(origin),
         start.empty() ? "empty" : "not a JSON object: it starts with " + quote(start));
  }
  JsonBuilder builder(input, list);
  constexpr unsigned flags =
      rapidjson::kParseNanAndInfFlag | rapidjson::kParseNumbersAsStringsFlag | MoreFlags;
  rapidjson::ParseResult result = rapidjson::Reader().Parse<flags>(input, builder);
  // RapidJSON takes a NUL byte for the end of the text.
  if (!result.IsError() && !input.ahead().empty())
    result.Set(rapidjson::kParseErrorDocumentRootNotSingular, input.Tell());
  if (!result.IsError()) return builder.take_root();

  if (builder.is_too_deep()) {
    fail(failure, "{} nests deeper than the limit of {} levels. Check that it is the right file.",
         printable(origin), json_depth_limit);
  }
  if (builder.is_too_large()) {
    fail(failure, "{} has more than the limit of {}. Check that it is the right file.", printable(origin),
         format_count(json_value_limit, "value"));
  }
  const bool bad_string = result.Code() == rapidjson::kParseErrorTermination;
  fail(failure, "{} is not valid JSON near line {} ({}). Mend it, or download it again.", printable(origin),
       input.line(),
       rapidjson::GetParseError_En(bad_string ? rapidjson::kParseErrorStringInvalidEncoding : result.Code()));
}

}  // namespace

const Json* Json::find(std::string_view name) const {
  if (type != Type::object) return nullptr;
  const Json* found = nullptr;
  for (const Json& member : items) {
    const bool alike = member.key.size() == name.size() && lower(member.key) == lower(name);
    if (member.key == name || (alike && (found == nullptr || found->key != name))) found = &member;
  }
  if (found != nullptr && found->is(Type::bulk)) {
    fail(Failure::checkpoint,
         "The list {} is too long to be read ({}). Check that its JSON file is the right one.",
         quote(found->key), format_bytes(found->text.size()));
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
  JsonInput input(text);
  return parse_input(input, origin, failure, nullptr);
}

Json parse_json_with_comments(std::string_view text, std::string_view origin, Failure failure) {
  JsonInput input(text);
  return parse_input<rapidjson::kParseCommentsFlag>(input, origin, failure, nullptr);
}

Json read_json_file(const std::string& path, std::uint64_t limit_bytes, Failure failure) {
  return parse_json(read_text_file(path, limit_bytes, failure), path, failure);
}

Json parse_json_list(std::string_view text, std::string_view origin, Failure failure, const JsonList& list) {
  JsonInput input(text);
  return parse_input(input, origin, failure, &list);
}

Json read_json_list(const std::string& path, Failure failure, const JsonList& list) {
  const TextFile text = open_text_file(path, failure);
  JsonInput input(text);
  return parse_input(input, path, failure, &list);
}

}  // namespace fst
