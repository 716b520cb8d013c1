#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace fst {

/// The element types of the safetensors format.
enum class DType : std::uint8_t {
  f4,
  f6_e2m3,
  f6_e3m2,
  boolean,
  u8,
  i8,
  f8_e5m2,
  f8_e4m3,
  f8_e8m0,
  f8_e4m3fnuz,
  f8_e5m2fnuz,
  i16,
  u16,
  f16,
  bf16,
  i32,
  u32,
  f32,
  c64,
  f64,
  i64,
  u64,
};

constexpr unsigned bits_of(DType type) {
  if (type == DType::f4) return 4;
  if (type <= DType::f6_e3m2) return 6;
  if (type <= DType::f8_e5m2fnuz) return 8;
  if (type <= DType::bf16) return 16;
  return type <= DType::f32 ? 32 : 64;
}

/// The name in a safetensors header, such as "BF16".
std::string_view name_of(DType type);

/// The inverse of name_of; case-sensitive, as the format is.
std::optional<DType> dtype_named(std::string_view name);

}  // namespace fst
