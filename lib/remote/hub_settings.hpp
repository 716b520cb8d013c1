// Where huggingface_hub keeps things, and the variables that it heeds.
#pragma once

#include <optional>
#include <string>

namespace fst {

std::string hub_cache_root();

/// Without a slash at its end.
std::string hub_endpoint();

std::optional<std::string> hub_token();

bool is_hub_offline();

}  // namespace fst
