// What the fuzz targets share. Each defines fuzz(), which may throw Error and must not do anything worse.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "fst/error.hpp"
#include "sys/text.hpp"

namespace fst::test {

void fuzz(const std::string& input);

inline void expect(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

/// Whether the input was accepted.
inline bool try_input(const std::string& input) {
  try {
    fuzz(input);
    return true;
  } catch (const Error& error) {
    std::string message = error.what();
    std::ranges::replace(message, '\n', ' ');
    expect(printable(message) == message, "a message is safe on a terminal");
    expect(error.failure() == Failure::checkpoint || error.failure() == Failure::usage,
           "bad input is called that");
    return false;
  }
}

}  // namespace fst::test
