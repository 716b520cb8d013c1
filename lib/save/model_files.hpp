// The files that go with saved weights: the source's own, its config as converted, and an index.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "fst/options.hpp"
#include "plan/layout.hpp"
#include "save/convention.hpp"
#include "save/saved_set.hpp"

namespace fst {

struct ModelFile {
  std::string name;                 ///< a path within the saved folder
  std::string source;               ///< the file that it comes from, if any
  std::optional<std::string> text;  ///< its contents, unless they are the source's
  bool is_optional = false;         ///< no library is known to read it with the model
  const FileTree* tree = nullptr;   ///< that `source` is in

  [[nodiscard]] std::uint64_t bytes() const;

  /// Whether the file at `path` already has these contents.
  [[nodiscard]] bool is_at(const std::string& path) const;
  void write_to(const File& file) const;
};

struct ModelFiles {
  std::vector<ModelFile> files;  ///< sorted by name
  std::vector<std::string> empty_folders;
};

/// Notes in `diagnostics` what is left out.
ModelFiles choose_model_files(const Catalog& catalog, const Layout& layout, const Options& options,
                              const Convention& convention, const SavedSet& set, Diagnostics& diagnostics);

}  // namespace fst
