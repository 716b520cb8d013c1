#pragma once

#include <fmt/core.h>

#include <string>
#include <system_error>
#include <utility>

#include "fst/error.hpp"

namespace fst {

/// Throws Error. Pass anything that came from a file or a user through printable() or quote() first.
template <class... Args>
[[noreturn]] void fail(Failure failure, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(failure, fmt::format(format, std::forward<Args>(args)...));
}

inline std::string errno_text(int code) { return std::generic_category().message(code); }

}  // namespace fst
