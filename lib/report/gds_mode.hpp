#pragma once

#include <optional>
#include <string_view>

namespace fst {

/// Report::gds_native in words.
inline std::string_view describe_gds_mode(std::optional<bool> native) {
  if (!native) return "cuFile may fall back unseen; turn allow_compat_mode off to be sure of true GDS";
  return *native ? "true GPUDirect Storage"
                 : "cuFile's compatibility mode, through host memory: not true GDS";
}

}  // namespace fst
