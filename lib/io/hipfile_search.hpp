// Finds a hipFile that fits the process. It links a HIP runtime, and a second one in a process breaks both.
#pragma once

#include <string>

namespace fst {

/// Throws Error (unavailable) if no hipFile is installed. It loads nothing.
void require_hipfile();

/// The path of the first hipFile that needs no runtime but the one that the process has already. Throws Error
/// (unavailable) with the reason and the remedy. It loads nothing.
std::string find_fitting_hipfile();

}  // namespace fst
