#pragma once

#include <string>

namespace fst::gpu {

/// A libamdhip64, which is never unloaded.
struct HipLibrary {
  void* handle;
  std::string path;
};

/// The HIP runtime that the process already has, since a second one would find no device. Otherwise it loads
/// an installed one of any version. Throws Error (unavailable) with the reason and the remedy.
HipLibrary open_hip_library();

}  // namespace fst::gpu
