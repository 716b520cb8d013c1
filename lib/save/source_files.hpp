// Which of the files around a checkpoint's weights belong in a save.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "save/convention.hpp"

namespace fst {

/// A subfolder with more entries than this holds a data set or logs.
constexpr std::size_t most_entries_in_subfolder = 10'000;

/// Paths within the catalog's folder.
struct SourceFiles {
  struct Copied {
    std::string name;
    bool is_needed = false;  ///< a library is known to read it with the model
  };

  std::vector<Copied> copied;
  std::vector<std::string> left_out;       ///< a folder's ends in a slash
  std::vector<std::string> empty_folders;  ///< of modules that have no files, such as 2_Normalize
};

/// `target` is the folder to be saved, which may lie within the source's.
SourceFiles survey_source(const Catalog& catalog, const Convention& convention, const std::string& target);

/// Whether the name is one by which a library reads a config, a tokenizer or a model's own code.
bool is_read_with_model(std::string_view name);

/// Whether the name is that of a model card, a picture or a log, which changes nothing that a model computes.
bool is_for_people(std::string_view name);

}  // namespace fst
