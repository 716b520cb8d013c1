// Number formats from their definitions, by search rather than by bit tricks: nothing shared with the
// back ends.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <map>
#include <vector>

#include "fst/dtype.hpp"

namespace fst::selftest {

inline double value_of(DType type, std::uint64_t code) {
  if (type == DType::f64) return std::bit_cast<double>(code);
  if (type == DType::f32) return std::bit_cast<float>(static_cast<std::uint32_t>(code));
  if (type == DType::i8) return static_cast<std::int8_t>(code);
  if (type == DType::f8_e8m0) return code == 255 ? NAN : std::ldexp(1.0, static_cast<int>(code) - 127);
  static const std::map<DType, std::pair<int, int>> mantissa_and_bias = {
      {DType::bf16, {7, 127}},   {DType::f16, {10, 15}},       {DType::f8_e4m3, {3, 7}},
      {DType::f8_e5m2, {2, 15}}, {DType::f8_e4m3fnuz, {3, 8}}, {DType::f8_e5m2fnuz, {2, 16}}};
  const auto [mantissa_bits, bias] = mantissa_and_bias.at(type);
  const std::uint64_t sign = 1U << (bits_of(type) - 1);
  const int exponent = static_cast<int>((code & (sign - 1)) >> mantissa_bits);
  const double fraction = std::ldexp(static_cast<double>(code % (1U << mantissa_bits)), -mantissa_bits);
  double magnitude =
      exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  if (type == DType::f8_e4m3fnuz || type == DType::f8_e5m2fnuz) {
    if (code == sign) magnitude = NAN;
  } else if (type == DType::f8_e4m3) {
    if (magnitude > 448) magnitude = NAN;
  } else if (exponent == (2 * bias) + 1) {
    magnitude = fraction == 0 ? INFINITY : NAN;
  }
  return (code & sign) != 0 ? -magnitude : magnitude;
}

/// The value of `type` nearest to x, ties to the even code.
inline double rounded_to(DType type, float x) {
  if (type == DType::i8) return std::isnan(x) ? 0 : std::nearbyint(x) + 0.0;
  if (type == DType::f32 || std::isnan(x)) return x;
  static std::map<DType, std::vector<double>> ladders;
  std::vector<double>& ladder = ladders[type];
  if (ladder.empty()) {
    while (std::isfinite(value_of(type, ladder.size()))) ladder.push_back(value_of(type, ladder.size()));
    ladder.push_back((2 * ladder.back()) - ladder[ladder.size() - 2]);  // the rung that stands for infinity
  }
  const double magnitude = std::min<double>(std::abs(x), ladder.back());
  auto code = static_cast<std::size_t>(std::ranges::lower_bound(ladder, magnitude) - ladder.begin());
  if (code > 0) {
    const double middle = (ladder[code - 1] + ladder[code]) / 2;
    if (magnitude < middle || (magnitude == middle && code % 2 == 1)) --code;
  }
  if (code == 0 && type == DType::f8_e4m3fnuz) return 0;
  return std::copysign(code + 1 == ladder.size() ? INFINITY : ladder[code], x);
}

inline bool same_value(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

}  // namespace fst::selftest
