#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fst/diagnostic.hpp"

namespace fst {

/// Remarks in the order in which they were made. docs/troubleshooting.md lists the codes.
class Diagnostics : public std::vector<Diagnostic> {
 public:
  void check(std::string code, std::string text) {
    push_back({std::move(code), Severity::check, {}, std::move(text)});
  }

  void note(std::string code, std::string text, std::string_view tensor = {}) {
    push_back({std::move(code), Severity::note, std::string(tensor), std::move(text)});
  }

  void warn(std::string code, std::string text, std::string_view tensor = {}) {
    push_back({std::move(code), Severity::warning, std::string(tensor), std::move(text)});
  }

  void append(const Diagnostics& others) { insert(end(), others.begin(), others.end()); }
};

}  // namespace fst
