#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace fst {

/// A CRC-32 as saved ranks and manifests hold it: exactly eight hex digits.
inline std::optional<std::uint32_t> parse_crc(std::string_view text) {
  std::uint32_t crc = 0;
  const char* begin = text.data();
  const char* end = begin + text.size();
  if (text.size() != 8 || std::from_chars(begin, end, crc, 16).ptr != end) return std::nullopt;
  return crc;
}

}  // namespace fst
