#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace fst {

enum class Severity : std::uint8_t {
  check,    ///< a further check held, or something was written
  note,     ///< something was decided for the user
  warning,  ///< the result may not be what the user wants
};

std::string_view name_of(Severity severity);

/// One remark on a load. Programs should test its code, which never changes, and not its text.
struct Diagnostic {
  std::string code;  ///< such as "all-zero"
  Severity severity = Severity::note;
  std::string tensor;  ///< the first one that it concerns; empty if it concerns none
  std::string text;    ///< safe to print on a terminal

  bool operator==(const Diagnostic&) const = default;
};

}  // namespace fst
