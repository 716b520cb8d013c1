#pragma once

#include <string>

#include "sys/shared_library.hpp"

namespace fst {

/// Loads a plug-in from the fst/ folder beside libfst; the working directory plays no part. Throws Error
/// (unavailable) with the reason.
SharedLibrary open_plugin(const std::string& file_name);

}  // namespace fst
