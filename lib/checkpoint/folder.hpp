// Choosing among the files of one folder.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/discover.hpp"
#include "checkpoint/file_name.hpp"

namespace fst {

/// The files that an index names.
FileSet indexed_set(const FileTree& tree, const std::string& index_path);

class Folder {
 public:
  /// Lists the folder. `wanted_variant` is in lower case, and may be empty.
  Folder(const FileTree& tree, std::string path, std::string_view wanted_variant);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] bool has_weights() const { return !weights_.empty(); }
  [[nodiscard]] bool has_variant(std::string_view variant) const;

  /// Tells the tree which files a choice is likely to read, which saves a distant server some round trips.
  void anticipate_reads() const;

  /// The files of that variant or, if it is empty, of the one that the folder's owner most likely means.
  FileSet choose(std::string variant, Catalog& catalog) const;

  /// Notes the safetensors files that are not in the set, and `why`.
  void note_skipped(const FileSet& set, std::string_view why, Catalog& catalog,
                    std::string_view variant = {}) const;

 private:
  [[nodiscard]] std::vector<std::string> variants(std::string_view except = {}) const;
  [[nodiscard]] std::vector<std::string> names_of(std::string_view variant, bool indexes) const;
  [[nodiscard]] std::vector<std::string> unfinished_downloads() const;
  [[nodiscard]] std::string likely_variant() const;
  [[nodiscard]] FileSet set_of(const std::string& variant, Catalog& catalog) const;
  [[nodiscard]] std::optional<FileSet> set_despite_index(const std::string& variant, FileSet& indexed,
                                                         Catalog& catalog) const;
  void check_shard_numbers(const std::vector<std::string>& files) const;
  [[noreturn]] void fail_without_weights() const;

  const FileTree& tree_;
  std::string path_;
  std::vector<std::string> names_;
  std::vector<WeightsName> weights_;
};

}  // namespace fst
