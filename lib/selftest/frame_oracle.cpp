#include "selftest/frame_oracle.hpp"

#include <cstring>

namespace fst::selftest {
namespace {

/// The bits of `value` that `mask` has, side by side. It takes them a run at a time.
std::uint32_t gather_bits(std::uint64_t value, std::uint64_t mask) {
  std::uint64_t gathered = 0;
  for (int filled = 0; mask != 0;) {
    const int from = __builtin_ctzll(mask);
    const int run = __builtin_ctzll(~(mask >> from));
    gathered |= (value >> from) % (1ULL << run) << filled;
    filled += run;
    mask = mask >> (from + run) << (from + run);
  }
  return static_cast<std::uint32_t>(gathered);
}

std::array<unsigned, 256> assign_codes(const OracleCode& lengths) {
  std::array<unsigned, 256> codes{};
  unsigned next = 0;
  for (unsigned length = 1; length < 16; ++length, next *= 2) {
    for (unsigned symbol = 0; symbol < codes.size(); ++symbol) {
      if (lengths[symbol] == length) codes[symbol] = next++;
    }
  }
  return codes;
}

}  // namespace

std::uint32_t OracleMethod::with_symbol(std::uint32_t others, unsigned symbol) const {
  std::uint32_t value = others & ~symbol_bits;
  for (std::uint32_t left = symbol_bits; left != 0; left &= left - 1, symbol /= 2)
    value |= symbol % 2 << __builtin_ctz(left);
  return value;
}

std::vector<std::byte> write_frame(const OracleMethod& method, const OracleCode& code,
                                   std::span<const std::byte> data) {
  const std::size_t lanes_at = method.lanes_at(data.size());
  std::vector<std::byte> frame(lanes_at + data.size() + 512);
  auto* out = reinterpret_cast<std::uint8_t*>(frame.data());
  for (unsigned symbol = 0; symbol < code.size(); ++symbol)
    out[symbol / 2] |= code[symbol] << (symbol % 2 * 4);

  const std::array<unsigned, 256> codes = assign_codes(code);
  const unsigned size = method.value_bytes;
  const std::uint64_t rest_bits = (1ULL << (8 * size)) - 1 - method.symbol_bits;
  std::size_t position = 8 * lanes_at;
  for (std::size_t lane = 0; lane < 256; ++lane) {
    for (std::size_t group = 16 * lane; group < data.size(); group += 16 * 256) {
      for (std::size_t at = group; at < group + 16; at += size) {
        std::uint32_t value = 0;
        std::memcpy(&value, data.data() + at, size);
        const std::uint32_t rest = gather_bits(value, rest_bits);
        std::memcpy(out + oracle_rests_at + (at / size * (size - 1)), &rest, size - 1);
        const unsigned symbol = gather_bits(value, method.symbol_bits);
        for (unsigned bit = code[symbol], bits = codes[symbol]; bit-- > 0; ++position)
          out[position / 8] |= (bits >> bit) % 2 << (7 - position % 8);
      }
    }
    position = (position + 7) / 8 * 8;
    const auto end = static_cast<std::uint16_t>((position / 8) - lanes_at);
    std::memcpy(out + oracle_lane_ends_at + (2 * lane), &end, sizeof end);
  }
  frame.resize((position / 8 + 15) / 16 * 16);
  return frame;
}

OracleCode code_of_frame(std::span<const std::byte> frame) {
  OracleCode code{};
  for (unsigned symbol = 0; symbol < code.size(); ++symbol)
    code[symbol] = (static_cast<unsigned>(frame[symbol / 2]) >> (symbol % 2 * 4)) % 16;
  return code;
}

}  // namespace fst::selftest
