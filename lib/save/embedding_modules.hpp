// What sentence-transformers' modules.json says about the files of its folder.
#pragma once

#include <set>
#include <string>

#include "io/file_tree.hpp"

namespace fst {

struct EmbeddingModules {
  std::set<std::string> folders;  ///< the subfolders that hold modules
  /// The module in the folder itself reads model.safetensors, and not through transformers.
  bool root_needs_model_file = false;
};

/// Empty if the folder has no modules.json, or one that sentence-transformers couldn't read either.
EmbeddingModules read_embedding_modules(const FileTree& tree, const std::string& folder);

}  // namespace fst
