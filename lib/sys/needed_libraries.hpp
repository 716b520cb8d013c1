#pragma once

#include <string>
#include <vector>

namespace fst {

/// The names of the libraries that loading this one would load too, read from its file without running any of
/// it. Throws Error if it is not a 64-bit shared library.
std::vector<std::string> needed_libraries(const std::string& path);

}  // namespace fst
