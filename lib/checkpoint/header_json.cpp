#include "checkpoint/header_json.hpp"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

static_assert(header_padding_bytes >= simdjson::SIMDJSON_PADDING);

constexpr std::string_view shortest_entry = R"("":{"dtype":"U8","shape":[],"data_offsets":[0,1]})";

class HeaderReader {
 public:
  explicit HeaderReader(Header& header) : header_(header) {}

  void read(std::string_view json) {
    check_ends(json);
    header_.tensors.reserve(json.size() / shortest_entry.size());
    simdjson::ondemand::parser parser;
    try {
      simdjson::ondemand::document document =
          parser.iterate(json.data(), json.size(), json.size() + header_padding_bytes);
      read_members(document.get_object());
      if (document.current_location().error() == simdjson::SUCCESS) refuse("more follows the header's JSON");
    } catch (const simdjson::simdjson_error& error) {
      if (error.error() == simdjson::MEMALLOC) throw std::bad_alloc();
      refuse(fmt::format("the header is not valid JSON ({})", error.what()));
    }
  }

 private:
  using Value = simdjson::ondemand::value;
  using Type = simdjson::ondemand::json_type;

  [[noreturn]] void refuse(std::string_view cause) const {
    fail(Failure::checkpoint, "{}: {}{}. Download the file again, or mend the program that wrote it.",
         printable(header_.file.path), tensor_ ? fmt::format("tensor {}: ", quote(*tensor_)) : "", cause);
  }

  static std::string_view token_of(Value& value) { return trim(value.raw_json_token()); }

  void check_ends(std::string_view json) const {
    json = trim(json);
    if (json.starts_with("\xef\xbb\xbf")) refuse("the header starts with a byte order mark");
    if (!json.starts_with('{')) refuse("the header is not a JSON object but " + quote(json.substr(0, 24)));
    if (json.ends_with('\0')) refuse("the header ends in NUL bytes, where only spaces may pad it");
    if (!json.ends_with('}')) refuse("the header's JSON does not end with '}'");
  }

  void read_members(simdjson::ondemand::object members) {
    bool has_metadata = false;
    for (auto member : members) {
      const std::string_view name = member.unescaped_key();
      if (name == "__metadata__") {
        if (std::exchange(has_metadata, true)) refuse("the header has __metadata__ twice");
        read_metadata(member.value());
      } else {
        tensor_ = name;
        read_tensor(member.value());
        tensor_.reset();
      }
    }
  }

  void read_metadata(Value metadata) {
    if (token_of(metadata) == "null") return;
    if (metadata.type() != Type::object) refuse("__metadata__ is not an object");
    header_.has_metadata = true;
    for (auto member : metadata.get_object()) {
      const std::string_view name = member.unescaped_key();
      std::string_view text;
      if (Value value = member.value(); value.get_string().get(text) != simdjson::SUCCESS) {
        refuse(fmt::format("the metadata value of {} is not a valid string", quote(name)));
      }
      header_.metadata.push_back({std::string(name), std::string(text)});
    }
  }

  void read_tensor(Value entry) {
    static constexpr std::array<std::string_view, 3> fields = {"dtype", "shape", "data_offsets"};
    if (entry.type() != Type::object) refuse("its entry is not an object with dtype, shape and data_offsets");
    SourceTensor& tensor = header_.tensors.emplace_back();
    tensor.name = *tensor_;
    std::array<bool, fields.size()> seen{};
    for (auto member : entry.get_object()) {
      // Unescaping copies, so try the plain spellings first.
      const simdjson::ondemand::raw_json_string raw_key = member.key();
      const auto* known =
          std::ranges::find_if(fields, [&](std::string_view name) { return raw_key.unsafe_is_equal(name); });
      const std::string_view key = known != fields.end() ? *known : member.unescaped_key().value();
      const std::size_t field =
          (known != fields.end() ? known : std::ranges::find(fields, key)) - fields.begin();
      if (field < fields.size() && std::exchange(seen[field], true)) {
        refuse(fmt::format("its entry has {} twice", key));
      }
      switch (field) {
        case 0: tensor.dtype = read_dtype(member.value()); break;
        case 1: tensor.shape = read_numbers(member.value(), key); break;
        case 2: read_offsets(member.value(), tensor); break;
        default: check_unknown(member.value(), 3);
      }
    }
    for (std::size_t field = 0; field < fields.size(); ++field) {
      if (!seen[field]) refuse(fmt::format("its entry has no {}", fields[field]));
    }
  }

  [[nodiscard]] DType read_dtype(Value value) const {
    if (value.type() != Type::string) refuse("its dtype is not a string");
    const std::string_view name = value.get_string();
    const std::optional<DType> dtype = dtype_named(name);
    if (!dtype)
      refuse(fmt::format("its dtype {} is none of the format's, such as BF16 or F8_E4M3", quote(name)));
    return *dtype;
  }

  const std::vector<std::uint64_t>& read_numbers(Value list, std::string_view field) {
    if (list.type() != Type::array) refuse(fmt::format("its {} is not a list", field));
    numbers_.clear();
    for (Value element : list.get_array()) {
      if (element.get_uint64().get(numbers_.emplace_back()) != simdjson::SUCCESS) {
        refuse(fmt::format("its {} has {} where an unsigned 64-bit integer belongs", field,
                           quote(token_of(element))));
      }
    }
    return numbers_;
  }

  void read_offsets(Value list, SourceTensor& tensor) {
    const std::vector<std::uint64_t>& offsets = read_numbers(list, "data_offsets");
    if (offsets.size() != 2) {
      refuse(fmt::format("its data_offsets has {}, not 2", format_count(offsets.size(), "number")));
    }
    tensor.offset = offsets[0];
    tensor.bytes = offsets[1] - offsets[0];  // may wrap: no fault yet, as a later entry can replace this one
  }

  /// The on-demand parser would skip an unknown field without noticing that it isn't JSON.
  // NOLINTNEXTLINE(misc-no-recursion): bounded by header_depth_limit
  void check_unknown(Value value, unsigned depth) const {
    const Type type = value.type();
    if ((type == Type::object || type == Type::array) && depth > header_depth_limit) {
      refuse(fmt::format("its entry nests deeper than the limit of {} levels", header_depth_limit));
    }
    if (type == Type::object) {
      for (auto member : value.get_object()) {
        member.unescaped_key().value();
        check_unknown(member.value(), depth + 1);
      }
    } else if (type == Type::array) {
      for (auto element : value.get_array()) check_unknown(element.value(), depth + 1);
    } else if (type == Type::string) {
      value.get_string().value();
    } else if (type == Type::number) {
      value.get_double().value();
    } else if (const auto token = token_of(value); token != "true" && token != "false" && token != "null") {
      throw simdjson::simdjson_error(simdjson::TAPE_ERROR);
    }
  }

  Header& header_;
  std::optional<std::string_view> tensor_;  ///< the one being read, for messages
  std::vector<std::uint64_t> numbers_;
};

}  // namespace

void parse_header_json(std::string_view json, Header& header) { HeaderReader(header).read(json); }

}  // namespace fst
