#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace fst {

/// Terminal colours, or plain text.
struct Style {
  bool color = false;

  [[nodiscard]] std::string bold(std::string_view text) const { return paint(1, text); }
  [[nodiscard]] std::string dim(std::string_view text) const { return paint(2, text); }
  [[nodiscard]] std::string green(std::string_view text) const { return paint(32, text); }
  [[nodiscard]] std::string yellow(std::string_view text) const { return paint(33, text); }

 private:
  [[nodiscard]] std::string paint(int code, std::string_view text) const {
    return color ? fmt::format("\x1b[{}m{}\x1b[0m", code, text) : std::string(text);
  }
};

}  // namespace fst
