#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace fst {

/// 64-bit FNV-1a. Saved files record the ids that it makes, which catch mix-ups and not forgeries.
class Digest {
 public:
  Digest& add(std::string_view text) {
    add(text.size());
    for (const char c : text) mix(static_cast<unsigned char>(c));
    return *this;
  }
  Digest& add(std::uint64_t number) {
    for (unsigned shift = 0; shift < 64; shift += 8) mix((number >> shift) & 255);
    return *this;
  }
  [[nodiscard]] std::uint64_t value() const { return state_; }
  [[nodiscard]] std::string hex() const { return fmt::format("{:016x}", state_); }

 private:
  void mix(std::uint64_t byte) { state_ = (state_ ^ byte) * 0x100000001b3; }

  std::uint64_t state_ = 0xcbf29ce484222325;
};

}  // namespace fst
