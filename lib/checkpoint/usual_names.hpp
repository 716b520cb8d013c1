// Stands in for the listing of a folder whose server gives none.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/file_tree.hpp"

namespace fst {

/// The names in a folder, sorted, less the hidden ones. Where the server lists no folders, they are those of
/// the names that libraries give a model's files that turn out to be there, and those that lead on from them.
std::vector<std::string> names_in_folder(const FileTree& tree, const std::string& folder,
                                         std::string_view variant = {});

}  // namespace fst
