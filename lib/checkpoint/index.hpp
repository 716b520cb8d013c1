// A *.safetensors.index.json: which file supplies each tensor.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/file_tree.hpp"
#include "sys/numbers.hpp"

namespace fst {

constexpr std::uint64_t index_limit_bytes = 256 * MiB;

struct IndexEntry {
  std::string_view name;
  std::uint32_t file = 0;
};

struct Index {
  std::vector<std::string> files;   ///< sorted, and relative to the index's folder
  std::vector<IndexEntry> entries;  ///< as written, so a name can repeat
  std::optional<std::uint64_t> total_size;
  std::shared_ptr<const void> storage;  ///< of the entries' names
};

/// Throws Error (checkpoint), naming `path`.
Index parse_index(const std::string& text, const std::string& path);
Index read_index(const FileTree& tree, const std::string& path);

/// The normal form of a file name that `origin` gives. Throws Error (checkpoint) if it leads out of the
/// folder or to something hidden.
std::string path_within_folder(std::string_view name, std::string_view origin);

}  // namespace fst
