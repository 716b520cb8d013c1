// Number formats, written once for the host and the GPU. Branch-free, so that host loops vectorise.
// Rounding is to nearest, ties to even, with subnormals kept; each format has one NaN that encoding gives.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fst/dtype.hpp"
#include "ops/portable.hpp"

namespace fst {

template <class To, class From>
FST_PORTABLE To bits_as(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

constexpr std::uint32_t f32_magnitude_mask = 0x7fffffff;
constexpr std::uint32_t f32_infinity = 0x7f800000;
constexpr std::uint32_t f32_nan = 0x7fc00000;

FST_PORTABLE std::uint32_t magnitude_bits(float x) { return bits_as<std::uint32_t>(x) & f32_magnitude_mask; }
FST_PORTABLE bool is_nan(float x) { return magnitude_bits(x) > f32_infinity; }
FST_PORTABLE bool is_finite(float x) { return magnitude_bits(x) < f32_infinity; }

/// `condition ? yes : no` by masks, since compilers turn a chain of conditionals back into branches.
FST_PORTABLE std::uint32_t choose(bool condition, std::uint32_t yes, std::uint32_t no) {
  return no ^ ((yes ^ no) & (0U - static_cast<std::uint32_t>(condition)));
}

enum class Specials : std::uint8_t {
  ieee,  ///< the top exponent holds infinity and NaNs
  fn,    ///< no infinity; the top code is NaN
  fnuz,  ///< no infinity and no negative zero, whose code is NaN
};

template <class Storage, unsigned MantissaBits, unsigned Bias, Specials Kind>
struct SmallFloat {
  using Bits = Storage;
  static constexpr unsigned sign_shift = 32 - (8 * sizeof(Bits));
  static constexpr unsigned dropped = 23 - MantissaBits;
  static constexpr std::uint32_t sign_bit = 0x80000000U >> sign_shift;
  static constexpr std::uint32_t top_code = sign_bit - 1;
  static constexpr std::uint32_t top_exponent = top_code >> MantissaBits << MantissaBits;
  static constexpr std::uint32_t rebias = (127 - Bias) << 23;

  static FST_PORTABLE float decode(Bits code) {
    const std::uint32_t magnitude = code & top_code;
    const auto smallest = bits_as<float>((128 - Bias - MantissaBits) << 23);
    const auto subnormal = bits_as<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * smallest);
    std::uint32_t bits = magnitude >> MantissaBits == 0 ? subnormal : (magnitude << dropped) + rebias;
    if (Kind == Specials::ieee)
      bits = magnitude >= top_exponent ? (magnitude << dropped) | f32_infinity : bits;
    if (Kind == Specials::fn) bits = magnitude == top_code ? f32_nan : bits;
    if (Kind == Specials::fnuz) bits = code == sign_bit ? f32_nan : bits;
    return bits_as<float>(bits | ((code & sign_bit) << sign_shift));
  }

  /// Formats without infinity take only NaN and values in range: clamp first.
  static FST_PORTABLE Bits encode(float x) {
    const std::uint32_t magnitude = magnitude_bits(x);
    std::uint32_t sign = (bits_as<std::uint32_t>(x) >> sign_shift) & sign_bit;
    const std::uint32_t half_to_even = (1U << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1);
    // Adding a float whose last bit weighs one subnormal step lets the hardware round.
    const std::uint32_t aligner = (151 - Bias - MantissaBits) << 23;
    const std::uint32_t subnormal =
        bits_as<std::uint32_t>(bits_as<float>(magnitude) + bits_as<float>(aligner)) - aligner;
    std::uint32_t code =
        choose(magnitude < rebias + (1U << 23), subnormal, (magnitude - rebias + half_to_even) >> dropped);
    if (Kind == Specials::ieee) code = code < top_exponent ? code : top_exponent;
    if (Kind == Specials::fnuz) sign = code == 0 ? 0 : sign;
    const std::uint32_t ieee_nan = top_exponent | (1U << (MantissaBits - 1));
    const std::uint32_t nan =
        Kind == Specials::ieee ? ieee_nan : (Kind == Specials::fn ? top_code : sign_bit);
    return static_cast<Bits>(choose(is_nan(x), nan, code | sign));
  }
};

using F16 = SmallFloat<std::uint16_t, 10, 15, Specials::ieee>;
using E5M2 = SmallFloat<std::uint8_t, 2, 15, Specials::ieee>;
using E4M3 = SmallFloat<std::uint8_t, 3, 7, Specials::fn>;
using E4M3Fnuz = SmallFloat<std::uint8_t, 3, 8, Specials::fnuz>;
using E5M2Fnuz = SmallFloat<std::uint8_t, 2, 16, Specials::fnuz>;

struct BF16 {
  using Bits = std::uint16_t;
  static FST_PORTABLE float decode(Bits code) { return bits_as<float>(std::uint32_t{code} << 16); }
  static FST_PORTABLE Bits encode(float x) {
    const auto bits = bits_as<std::uint32_t>(x);
    return static_cast<Bits>((is_nan(x) ? f32_nan : bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
  }
};

struct F32 {
  using Bits = std::uint32_t;
  static FST_PORTABLE float decode(Bits code) { return bits_as<float>(code); }
  static FST_PORTABLE Bits encode(float x) { return is_nan(x) ? f32_nan : bits_as<Bits>(x); }
};

/// Narrower types are reached through F32, so F64 is rounded twice, as in PyTorch.
struct F64 {
  using Bits = std::uint64_t;
  static FST_PORTABLE float decode(Bits code) { return static_cast<float>(bits_as<double>(code)); }
};

struct E8M0 {
  using Bits = std::uint8_t;
  static FST_PORTABLE float decode(Bits code) {
    return bits_as<float>(code == 0xff ? f32_nan : (code == 0 ? 1U << 22 : std::uint32_t{code} << 23));
  }
  /// Takes powers of two, which is all that doubling gives. Too large a one becomes NaN.
  static FST_PORTABLE Bits encode(float x) { return static_cast<Bits>(magnitude_bits(x) >> 23); }
};

struct I8 {
  using Bits = std::uint8_t;
  static FST_PORTABLE float decode(Bits code) { return static_cast<std::int8_t>(code); }
  /// Takes values in range; NaN becomes 0.
  static FST_PORTABLE Bits encode(float x) {
    return static_cast<Bits>(is_nan(x) ? 0 : bits_as<std::uint32_t>(x + 0x1.8p23F));
  }
};

/// Calls use(Format{}) for a type that can be decoded.
template <class Use>
FST_PORTABLE auto with_decoder(DType type, const Use& use) {
  switch (type) {
    case DType::bf16: return use(BF16{});
    case DType::f16: return use(F16{});
    case DType::f8_e4m3: return use(E4M3{});
    case DType::f8_e4m3fnuz: return use(E4M3Fnuz{});
    case DType::f8_e5m2: return use(E5M2{});
    case DType::f8_e5m2fnuz: return use(E5M2Fnuz{});
    case DType::u8:  // only scales are decoded from U8, and those are MXFP8's exponents
    case DType::f8_e8m0: return use(E8M0{});
    case DType::i8: return use(I8{});
    case DType::f64: return use(F64{});
    default: return use(F32{});
  }
}

/// Calls use(Format{}) for a type that a conversion can produce.
template <class Use>
FST_PORTABLE auto with_encoder(DType type, const Use& use) {
  switch (type) {
    case DType::bf16: return use(BF16{});
    case DType::f16: return use(F16{});
    case DType::f8_e4m3: return use(E4M3{});
    case DType::f8_e4m3fnuz: return use(E4M3Fnuz{});
    case DType::f8_e8m0: return use(E8M0{});
    case DType::i8: return use(I8{});
    default: return use(F32{});
  }
}

/// Whether a stored value is finite. An F64 can be, although its decoded F32 is not.
template <class Format>
FST_PORTABLE bool code_is_finite(typename Format::Bits code) {
  if constexpr (sizeof code == 8) {
    return ((code >> 52) & 0x7ff) != 0x7ff;
  } else if constexpr (std::is_same_v<Format, F16>) {
    return (code & F16::top_exponent) != F16::top_exponent;
  } else {
    return is_finite(Format::decode(code));
  }
}

FST_PORTABLE bool is_signed_integer(DType type) {
  return type == DType::i8 || type == DType::i16 || type == DType::i32 || type == DType::i64;
}

/// BOOL counts as one.
FST_PORTABLE bool is_integer(DType type) {
  return is_signed_integer(type) || type == DType::boolean || type == DType::u8 || type == DType::u16 ||
         type == DType::u32 || type == DType::u64;
}

/// Conversion::general_cast of one element, in the low bits of each code. As in PyTorch, integers wrap, and
/// reach F16 and BF16 through F32.
FST_PORTABLE std::uint64_t cast_code(DType from, DType to, std::uint64_t code) {
  if (!is_integer(from)) {
    return bits_as<std::uint64_t>(with_decoder(from, [=](auto format) -> double {
      return decltype(format)::decode(static_cast<typename decltype(format)::Bits>(code));
    }));
  }
  const unsigned unused = 64 - bits_of(from);
  const bool is_signed = is_signed_integer(from);
  if (is_signed) code = static_cast<std::uint64_t>(static_cast<std::int64_t>(code << unused) >> unused);
  if (from == DType::boolean || to == DType::boolean) code = code != 0 ? 1 : 0;
  if (is_integer(to)) return code;
  const auto as_signed = static_cast<std::int64_t>(code);
  if (to == DType::f64)
    return bits_as<std::uint64_t>(is_signed ? static_cast<double>(as_signed) : static_cast<double>(code));
  const float value = is_signed ? static_cast<float>(as_signed) : static_cast<float>(code);
  return with_encoder(to, [=](auto format) -> std::uint64_t { return decltype(format)::encode(value); });
}

/// The same code read as FNUZ is half the value, except for negative zero and the NaNs.
FST_PORTABLE std::uint8_t e4m3_to_fnuz(std::uint8_t code) {
  return (code & 0x7f) == 0x7f ? 0x80 : (code == 0x80 ? 0 : code);
}

/// The largest value that quantising to `type` gives.
FST_PORTABLE float quantized_limit(DType type) {
  return type == DType::i8 ? 127.0F : (type == DType::f8_e4m3fnuz ? 240.0F : 448.0F);
}

/// Magnitudes order as their bits do, so a peak is an integer maximum. Infinity and NaN don't count.
FST_PORTABLE std::uint32_t peak_bits(float x) { return choose(is_finite(x), magnitude_bits(x), 0); }

FST_PORTABLE float scale_for_peak(std::uint32_t peak, DType type) {
  const float scale = bits_as<float>(peak) / quantized_limit(type);
  return peak == 0 ? 1.0F : (scale < 0x1p-126F ? 0x1p-126F : scale);
}

/// x over its scale, clamped; encoding then rounds it. NaN passes through.
FST_PORTABLE float scaled_and_clamped(float x, float scale, float limit) {
  const float scaled = x / scale;
  return scaled > limit ? limit : (scaled < -limit ? -limit : scaled);
}

}  // namespace fst
