#include "sys/json_writer.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include <cmath>

#include "sys/text.hpp"

namespace fst {

void JsonWriter::break_line(std::size_t depth) { out_.append("\n").append(2 * depth, ' '); }

JsonWriter& JsonWriter::literal(std::string_view text) {
  if (!after_key_ && !closers_.empty()) {
    if (!first_) out_ += ',';
    if (closers_.size() <= expanded_depth_) {
      break_line(closers_.size());
    } else if (!first_) {
      out_ += ' ';
    }
  }
  first_ = after_key_ = false;
  out_ += text;
  return *this;
}

JsonWriter& JsonWriter::open(char opener, char closer) {
  literal({&opener, 1});
  closers_.push_back(closer);
  first_ = true;
  return *this;
}

JsonWriter& JsonWriter::end() {
  if (!first_ && closers_.size() <= expanded_depth_) break_line(closers_.size() - 1);
  out_ += closers_.back();
  closers_.pop_back();
  first_ = false;
  return *this;
}

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name);
  out_ += ": ";
  after_key_ = true;
  return *this;
}

JsonWriter& JsonWriter::value(std::string_view text) {
  std::string mended;  // a path can hold any bytes, and JSON only UTF-8
  if (!simdjson::validate_utf8(text.data(), text.size())) text = mended = printable(text);
  literal("\"");
  for (const char c : text) {
    if (c == '"' || c == '\\') out_ += '\\';
    if (static_cast<unsigned char>(c) < 0x20 || c == 0x7f) {
      out_ += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      out_ += c;
    }
  }
  out_ += '"';
  return *this;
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

std::string JsonWriter::finish() {
  while (!closers_.empty()) end();
  out_ += '\n';
  return std::move(out_);
}

}  // namespace fst
