#include "sys/json_writer.hpp"

#include <fmt/core.h>
#include <rapidjson/prettywriter.h>
#include <simdjson.h>

#include <cmath>
#include <utility>

#include "sys/machine.hpp"
#include "sys/text.hpp"

namespace fst {

/// RapidJSON's output stream. It can turn the writer's line breaks into spaces, or into nothing at a bracket.
struct JsonText {
  using Ch = char;

  std::string bytes;
  bool on_one_line = false;

  // NOLINTBEGIN(readability-identifier-naming): RapidJSON calls these
  void Put(char c) {
    if (c != '\n' || !on_one_line) {
      if (bytes.size() == bytes.capacity()) check_growth();
      bytes += c;
    } else if (bytes.ends_with(',')) {
      bytes += ' ';
    }
  }
  void Flush() {}
  // NOLINTEND(readability-identifier-naming)

  /// The text is about to be copied, and may then grow by as much again.
  void check_growth() const {
    require_memory(bytes.size(), "The rest of the JSON", "List fewer tensors, with --rank or --include.");
  }
};

namespace {

/// Saved files must not change from release to release, and they spell a line feed \u000a. RapidJSON's own
/// quoting would write \n, and other escapes in upper case.
std::string json_literal(std::string_view text) {
  std::string literal = "\"";
  while (!text.empty()) {
    const char c = text[0];
    if (const auto control = c >= ' ' && c <= '~' ? std::nullopt : leading_control(text)) {
      literal += fmt::format("\\u{:04x}", control->code_point);
      text.remove_prefix(control->bytes);
      continue;
    }
    if (c == '"' || c == '\\') literal += '\\';
    // The rest of a character follows its first byte, and is never looked at alone.
    do {
      literal += text[0];
      text.remove_prefix(1);
    } while (!text.empty() && (text[0] & 0xc0) == 0x80);
  }
  return literal += '"';
}

}  // namespace

class JsonWriter::Printer : public rapidjson::PrettyWriter<JsonText> {
 public:
  explicit Printer(std::size_t expanded_depth) : expanded_depth_(expanded_depth) {
    Reset(text);
    SetFormatOptions(rapidjson::kFormatDefault);  // RapidJSON 1.1.0 leaves them uninitialised
  }

  [[nodiscard]] std::size_t depth() const { return level_stack_.GetSize() / sizeof(Level); }
  [[nodiscard]] bool in_array() const { return level_stack_.Top<Level>()->inArray; }

  /// Sets the style of the next token, which depends on how deep it is.
  Printer& styled() {
    text.on_one_line = depth() > expanded_depth_;
    SetIndent(' ', text.on_one_line ? 0 : 2);
    return *this;
  }

  JsonText text;

 private:
  std::size_t expanded_depth_;
};

JsonWriter::JsonWriter(std::size_t expanded_depth) : printer_(std::make_unique<Printer>(expanded_depth)) {}
JsonWriter::~JsonWriter() = default;

JsonWriter& JsonWriter::begin_object() {
  printer_->styled().StartObject();
  return *this;
}

JsonWriter& JsonWriter::begin_array() {
  printer_->styled().StartArray();
  return *this;
}

JsonWriter& JsonWriter::end() {
  printer_->in_array() ? printer_->styled().EndArray() : printer_->styled().EndObject();
  return *this;
}

JsonWriter& JsonWriter::literal(std::string_view text) {
  // RapidJSON uses the type only to assert that a key is a string.
  printer_->styled().RawValue(text.data(), text.size(),
                              text.starts_with('"') ? rapidjson::kStringType : rapidjson::kNumberType);
  return *this;
}

JsonWriter& JsonWriter::value(std::string_view text) {
  // A path can hold any bytes, and JSON only UTF-8.
  if (!simdjson::validate_utf8(text.data(), text.size())) return literal(json_literal(printable(text)));
  return literal(json_literal(text));
}

JsonWriter& JsonWriter::value(double number) {
  if (!std::isfinite(number)) return null();
  std::string text = fmt::format("{}", number);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return literal(text);
}

// NOLINTNEXTLINE(misc-no-recursion): bounded by json_depth_limit
JsonWriter& JsonWriter::value(const Json& json) {
  switch (json.type) {
    case Json::Type::null: return null();
    case Json::Type::string: return value(std::string_view(json.text));
    case Json::Type::array: return value(json.items);
    case Json::Type::object:
      begin_object();
      for (const Json& member : json.items) key(member.key).value(member);
      return end();
    default: return literal(json.text);
  }
}

std::string JsonWriter::take() { return std::exchange(printer_->text.bytes, {}); }

std::string JsonWriter::finish() {
  while (printer_->depth() > 0) end();
  return std::move(printer_->text.bytes += '\n');
}

}  // namespace fst
