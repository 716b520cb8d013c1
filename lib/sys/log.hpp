// The debug log behind --verbose.
#pragma once

#include <fmt/core.h>

#include <string>
#include <utility>

namespace fst {

/// Writes timed lines to standard error, or nothing. It belongs to one load, so that loads don't affect each
/// other. Pass anything that came from a file or a user through printable() or quote() first.
class Log {
 public:
  explicit Log(bool enabled = false) : enabled_(enabled) {}

  template <class... Args>
  void debug(fmt::format_string<Args...> format, Args&&... args) const {
    if (enabled_) write(fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  static void write(const std::string& line);

  bool enabled_;
};

}  // namespace fst
