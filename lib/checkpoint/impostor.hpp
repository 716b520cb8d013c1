#pragma once

#include <string_view>

namespace fst {

/// Throws Error (checkpoint) if `start` begins something that people mistake for a checkpoint. Ask only once
/// parsing has failed: a valid header length can begin with any of the same bytes.
void refuse_impostor(std::string_view path, std::string_view start);

}  // namespace fst
