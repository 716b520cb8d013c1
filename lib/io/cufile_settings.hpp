// What cuFile's settings say of its mode. Starting cuFile to ask takes longer than many a load.
#pragma once

#include <string>

namespace fst {

bool cufile_is_forced_into_compatibility();

/// Why cuFile can't be certain to bypass host memory; empty if only starting it can tell.
std::string why_cufile_is_not_worth_starting();

}  // namespace fst
