#pragma once

#include <optional>
#include <string_view>

#include "fst/tensor.hpp"

namespace fst {

/// Report::gds_native in words.
inline std::string_view describe_gds_mode(DeviceKind kind, std::optional<bool> native) {
  if (kind == DeviceKind::rocm) {
    if (!native) return "hipFile may fall back unseen; set HIPFILE_ALLOW_COMPAT_MODE=false to forbid that";
    return *native ? "hipFile with no fallback, so a read is direct or fails"
                   : "hipFile's compatibility mode, through host memory: not direct";
  }
  if (!native) return "cuFile may fall back unseen; turn allow_compat_mode off to be sure of true GDS";
  return *native ? "true GPUDirect Storage"
                 : "cuFile's compatibility mode, through host memory: not true GDS";
}

}  // namespace fst
