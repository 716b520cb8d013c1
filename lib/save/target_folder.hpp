// What a save may do to the files that its folder already holds.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "save/convention.hpp"
#include "save/model_files.hpp"
#include "save/saved_set.hpp"

namespace fst {

class TargetFolder {
 public:
  /// Throws Error (usage) if options.save is no folder, or is the input's. The arguments must outlive this.
  TargetFolder(const Catalog& catalog, const Layout& layout, const Options& options,
               const Convention& convention, const SavedSet& set, std::span<const ModelFile> model_files);

  /// Absolute, with no links in it.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  struct Changes {
    std::vector<std::string> obsolete;   ///< the files that the save overwrites or makes stale
    std::vector<std::string> leftovers;  ///< others that stay, and that a library will read with the model
    std::vector<std::string>
        not_replaced;  ///< sorted; they stay in place of the source's files of those names
  };

  [[nodiscard]] bool holds_input(const Catalog& catalog) const;

  /// Looks at the folder as it is now. Throws Error (usage) unless the obsolete files may go.
  Changes changes() const;  // NOLINT(*-use-nodiscard): also called for its checks

 private:
  [[noreturn]] void fail_over_input(const std::filesystem::path& input) const;
  void refuse_input_file(const std::filesystem::path& path) const;
  void refuse_other_weights(const std::string& name) const;
  void refuse_pipeline(std::span<const std::string> names) const;
  void refuse_blocked_path(const std::string& name) const;
  [[nodiscard]] bool writes(const std::string& name) const;
  [[nodiscard]] bool is_of_another_process(RankPart place) const;
  [[nodiscard]] bool is_of_another_save(const std::string& name) const;
  [[nodiscard]] bool replaces_all() const;
  [[nodiscard]] bool gives_way(const ModelFile& file) const;
  [[nodiscard]] bool is_stale(const std::string& name, bool holds_a_save) const;
  void add_stale_files_in(const std::string& subfolder, bool is_module,
                          std::vector<std::string>& obsolete) const;

  const Layout& layout_;
  const Options& options_;
  const Convention& convention_;
  const SavedSet& set_;
  std::span<const ModelFile> model_files_;
  std::filesystem::path path_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::string> inputs_;  ///< by device and inode
};

}  // namespace fst
