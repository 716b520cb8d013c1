#include "fst/dtype.hpp"

#include <algorithm>
#include <array>

namespace fst {
namespace {

constexpr std::array<std::string_view, 22> dtype_names = {
    "F4",      "F6_E2M3",     "F6_E3M2",     "BOOL", "U8",  "I8",  "F8_E5M2", "F8_E4M3",
    "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "I16",  "U16", "F16", "BF16",    "I32",
    "U32",     "F32",         "C64",         "F64",  "I64", "U64"};

}  // namespace

std::string_view name_of(DType type) { return dtype_names.at(static_cast<std::size_t>(type)); }

std::optional<DType> dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(dtype_names, name);
  if (found == dtype_names.end()) return std::nullopt;
  return static_cast<DType>(found - dtype_names.begin());
}

}  // namespace fst
