#include "sys/json.hpp"

#include <simdjson.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

// NOLINTNEXTLINE(misc-no-recursion): bounded by json_depth_limit
void read_json_value(simdjson::ondemand::value value, unsigned depth, Json& out) {
  using simdjson::ondemand::json_type;
  const std::string_view token = trim(value.raw_json_token());
  if (token == "NaN" || token == "Infinity" || token == "-Infinity") {
    out.type = Json::Type::number;
    out.text = token;
    return;
  }
  const json_type type = value.type();
  if (depth > json_depth_limit && (type == json_type::object || type == json_type::array)) {
    throw simdjson::simdjson_error(simdjson::DEPTH_ERROR);
  }
  if (type == json_type::object) {
    out.type = Json::Type::object;
    for (auto field : value.get_object()) {
      Json& member = out.items.emplace_back();
      member.key = std::string_view(field.unescaped_key());
      read_json_value(field.value(), depth + 1, member);
    }
  } else if (type == json_type::array) {
    out.type = Json::Type::array;
    for (auto element : value.get_array())
      read_json_value(element.value(), depth + 1, out.items.emplace_back());
  } else if (type == json_type::string) {
    out.type = Json::Type::string;
    out.text = std::string_view(value.get_string());
  } else if (type == json_type::number) {
    out.type = Json::Type::number;
    out.text = token;
    value.get_double().value();
  } else if (token == "true" || token == "false" || token == "null") {
    out.type = token == "null" ? Json::Type::null : Json::Type::boolean;
    out.text = token;
  } else {
    throw simdjson::simdjson_error(simdjson::TAPE_ERROR);
  }
}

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

Json parse_json(std::string text, std::string_view origin, Failure failure) {
  if (!trim(text).starts_with('{')) {
    fail(failure, "{} is {}. Restore it, or download it again.", printable(origin),
         trim(text).empty() ? "empty"
                            : "not a JSON object: it starts with " + quote(trim(text).substr(0, 40)));
  }
  const std::size_t size = text.size();
  text.append(simdjson::SIMDJSON_PADDING, ' ');
  simdjson::ondemand::parser parser;
  simdjson::ondemand::document document;
  simdjson::error_code error = parser.iterate(text.data(), size, text.size()).get(document);
  std::string place;
  if (error == simdjson::SUCCESS) {
    Json root;
    try {
      read_json_value(document.get_value(), 1, root);
    } catch (const simdjson::simdjson_error& thrown) {
      error = thrown.error();
    }
    const char* rest = nullptr;
    const bool stopped_early = document.current_location().get(rest) == simdjson::SUCCESS;
    if (error == simdjson::SUCCESS && !stopped_early) return root;
    if (error == simdjson::SUCCESS) error = simdjson::TRAILING_CONTENT;
    if (stopped_early && error != simdjson::INCOMPLETE_ARRAY_OR_OBJECT) {
      place = fmt::format(" near line {}", 1 + std::count(std::as_const(text).data(), rest, '\n'));
    }
  }
  if (error == simdjson::DEPTH_ERROR) {
    fail(failure, "{} nests deeper than the limit of {} levels. Check that it is the right file.",
         printable(origin), json_depth_limit);
  }
  fail(failure, "{} is not valid JSON{} ({}). Mend it, or download it again.", printable(origin), place,
       simdjson::error_message(error));
}

Json read_json_file(const std::string& path, std::uint64_t limit_bytes, Failure failure) {
  return parse_json(read_text_file(path, limit_bytes, failure), path, failure);
}

}  // namespace fst
