// Paths as strings, with links left unresolved: in the hub's cache, a file's siblings are beside the link.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/file_tree.hpp"

namespace fst {

std::string path_in(const std::string& folder, std::string_view name);
std::string folder_of(const std::string& path);  ///< "." for a bare name
std::string file_name_of(const std::string& path);

/// This machine's files. The functions below ask about those alone.
std::shared_ptr<const FileTree> local_tree();

bool is_folder(const std::string& path);

/// Whether anything has this name, be it a dangling link.
bool is_present(const std::string& path);

/// Whether the path leads to nothing, as opposed to something that may not be read.
bool is_missing(const std::string& path);

/// Where a symbolic link points, in one hop.
std::optional<std::string> link_target(const std::string& path);

/// `name`, and the target if `path` is a dangling link; printable.
std::string describe_missing(const std::string& path, std::string_view name);

/// The names in a folder, sorted, less the hidden ones. Throws Error (checkpoint).
std::vector<std::string> list_folder(const std::string& folder);

}  // namespace fst
