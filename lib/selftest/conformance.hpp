// What every back end must do. Each check compares a device's results with an oracle that shares no code with
// the back ends, and throws if they differ.
#pragma once

#include <vector>

#include "selftest/rig.hpp"

namespace fst::selftest {

struct ConformanceCheck {
  const char* name;
  unsigned seed;
  void (*run)(Rig&);
};

std::vector<ConformanceCheck> copy_checks();
std::vector<ConformanceCheck> convert_checks();
std::vector<ConformanceCheck> caller_memory_checks();
std::vector<ConformanceCheck> unpack_checks();

}  // namespace fst::selftest
