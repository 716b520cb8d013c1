// How a save knows the files that an earlier one wrote from those that the user has added or changed.
//
// The nanoseconds of a file's modification time are set to a digest of its name. Any write erases that mark,
// and it doesn't fit the file under another name. A list of files would have to lie in the folder, where it
// would be uploaded with the model, or in the weights, which would then depend on their neighbours. Where a
// copy or the file system drops the mark, the file counts as the user's, so nothing is lost.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "sys/file.hpp"

namespace fst {

/// Call it after the last write. `name` is the file's path within the saved folder.
void mark_as_saved(const File& file, std::string_view name);

bool is_marked_as_saved(const std::filesystem::path& folder, const std::string& name);

/// The marked files in a subfolder of `folder`, at any depth, by their paths within `folder`.
std::vector<std::string> marked_files_in(const std::filesystem::path& folder, const std::string& subfolder);

}  // namespace fst
