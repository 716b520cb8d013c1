// From what the user typed to the files that make the checkpoint.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "checkpoint/index.hpp"

namespace fst {

/// Files that belong together: a model, or one component of a diffusers pipeline.
struct FileSet {
  std::vector<std::string> paths;  ///< with an index, in the order of its files
  std::optional<Index> index;
  std::string index_path;
  std::string prefix;        ///< for its tensors' names
  bool saved_ranks = false;  ///< the files are named model-rank-R-part-P.safetensors
  std::string hint;          ///< what else the folder offers, should files be missing
};

/// Chooses the files, and sets the catalog's label, folder and adapter and its notes on what was passed over.
std::vector<FileSet> discover_files(const std::vector<std::string>& paths, const Options& options,
                                    Catalog& catalog);

}  // namespace fst
