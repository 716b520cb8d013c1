#pragma once

#include "sys/fail.hpp"

namespace fst {

[[noreturn]] inline void fail_assertion(const char* condition, const char* file, int line) {
  fail(Failure::system, "internal error: `{}` does not hold at {}:{}. Please report this bug in fst.",
       condition, file, line);
}

}  // namespace fst

/// Checks an invariant, in every build. It throws rather than aborts, so that the load is drained as after
/// any other failure and the program around the library lives on.
#define FST_ASSERT(condition) \
  ((condition) ? static_cast<void>(0) : ::fst::fail_assertion(#condition, __FILE_NAME__, __LINE__))
