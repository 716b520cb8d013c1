// CRC-32 as polynomial arithmetic. The "linear part" of a message's CRC is the register's value with no
// initial or final inversion. It is the XOR of the linear parts of the message's pieces, each shifted past
// the bytes that follow it, so pieces are summed in any order and zero bytes add nothing.
#pragma once

#include <cstdint>

#include "ops/portable.hpp"

namespace fst {

constexpr std::uint32_t crc_polynomial = 0xedb88320;  // bit 31 is the constant term
constexpr std::uint32_t crc_one = 0x80000000;

FST_PORTABLE constexpr std::uint32_t crc_times_x(std::uint32_t a) {
  return (a >> 1) ^ (crc_polynomial & (0U - (a & 1)));
}

FST_PORTABLE constexpr std::uint32_t crc_multiply(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (int i = 0; i < 32; ++i, a <<= 1, b = crc_times_x(b)) product ^= b & (0U - (a >> 31));
  return product;
}

/// of[k][d] shifts past d * 256^k bytes.
struct CrcPowers {
  std::uint32_t of[8][256];
};

constexpr CrcPowers make_crc_powers() {
  CrcPowers powers{};
  std::uint32_t step = crc_one >> 8;
  for (auto& digit : powers.of) {
    digit[0] = crc_one;
    for (int d = 1; d < 256; ++d) digit[d] = crc_multiply(digit[d - 1], step);
    step = crc_multiply(digit[255], step);
  }
  return powers;
}

/// The linear part of a message after `bytes` zeros are appended.
FST_PORTABLE std::uint32_t crc_shift(const CrcPowers& powers, std::uint32_t linear, std::uint64_t bytes) {
  for (int k = 0; bytes != 0; ++k, bytes >>= 8) {
    if ((bytes & 255) != 0) linear = crc_multiply(linear, powers.of[k][bytes & 255]);
  }
  return linear;
}

}  // namespace fst
