// Which of the files around a checkpoint's weights belong in a save.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "save/convention.hpp"

namespace fst {

/// Paths within the catalog's folder.
struct SourceFiles {
  std::vector<std::string> copied;
  std::vector<std::string> left_out;  ///< a folder's ends in a slash
};

/// `target` is the folder to be saved, which may lie within the source's.
SourceFiles survey_source(const Catalog& catalog, const Convention& convention, const std::string& target);

/// Whether the name is one by which a library reads a config, a tokenizer or a model's own code.
bool is_read_with_model(std::string_view name);

}  // namespace fst
