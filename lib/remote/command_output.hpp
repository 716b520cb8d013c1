#pragma once

#include <optional>
#include <string>

namespace fst {

/// What a shell command prints; nothing if it fails or prints a megabyte. It shares our standard input and
/// error, so that it can ask for a code. Heeds check_cancelled.
std::optional<std::string> output_of_command(const std::string& command);

}  // namespace fst
