// CRC-32 from its definition: nothing shared with the back ends or with ISA-L. A unit test holds it to zlib.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace fst::selftest {

class CrcOracle {
 public:
  void add(std::span<const std::byte> bytes) {
    static const std::array<std::uint32_t, 256> shifted = [] {
      std::array<std::uint32_t, 256> table{};
      for (std::uint32_t i = 0; i < table.size(); ++i) table[i] = after_zero_byte(i);
      return table;
    }();
    const std::uint32_t* table = shifted.data();
    for (const std::byte *at = bytes.data(), *end = at + bytes.size(); at != end; ++at)
      state_ = table[(state_ ^ static_cast<std::uint32_t>(*at)) & 0xff] ^ (state_ >> 8);
  }

  /// A zero byte maps the state linearly, so squaring that map's matrix doubles the bytes that it stands for.
  void add_zeros(std::uint64_t count) {
    Matrix matrix{};
    for (unsigned bit = 0; bit < matrix.size(); ++bit) matrix[bit] = after_zero_byte(1U << bit);
    for (; count != 0; count /= 2) {
      if (count % 2 == 1) state_ = times(matrix, state_);
      const Matrix half = matrix;
      for (std::uint32_t& column : matrix) column = times(half, column);
    }
  }

  [[nodiscard]] std::uint32_t value() const { return ~state_; }

 private:
  using Matrix = std::array<std::uint32_t, 32>;

  static std::uint32_t after_zero_byte(std::uint32_t state) {
    constexpr std::uint32_t polynomial = 0xedb88320;
    for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ (state % 2 == 1 ? polynomial : 0);
    return state;
  }

  static std::uint32_t times(const Matrix& matrix, std::uint32_t vector) {
    std::uint32_t product = 0;
    for (unsigned bit = 0; bit < matrix.size(); ++bit) product ^= (vector >> bit) % 2 == 1 ? matrix[bit] : 0;
    return product;
  }

  std::uint32_t state_ = 0xffffffff;
};

}  // namespace fst::selftest
