#pragma once

#include <cstddef>
#include <string_view>

#include "checkpoint/header.hpp"

namespace fst {

/// Bytes that must be readable after the JSON.
constexpr std::size_t header_padding_bytes = 128;

/// Adds the metadata and the entries, as written and unchecked against each other, to `header`. A tensor's
/// `offset` counts from the start of the data. Throws Error (checkpoint).
void parse_header_json(std::string_view json, Header& header);

}  // namespace fst
