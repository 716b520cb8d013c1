#include <fmt/core.h>

#include <array>

#include "fst/tensor.hpp"

namespace fst {

std::string_view name_of(DeviceKind kind) {
  return std::array{"cpu", "cuda", "rocm"}.at(static_cast<std::size_t>(kind));
}

std::string name_of(DeviceId device) {
  if (device.kind == DeviceKind::cpu) return "cpu";
  return fmt::format("{}:{}", name_of(device.kind), device.index);
}

}  // namespace fst
