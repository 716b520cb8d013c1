// A hidden folder where files are written, and the renames that put them in place.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "sys/file.hpp"

namespace fst {

/// Lies in the target folder or, while there is none, beside it, and is removed with this object. Failed
/// calls throw std::filesystem::filesystem_error.
class Staging {
 public:
  /// Stages one rank, or the whole folder. It clears what dead processes left of either, and throws Error
  /// (usage) if a live one is writing the same. `target` is absolute, with no links in it.
  Staging(std::filesystem::path target, std::optional<unsigned> rank);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  /// Whether a path leads through any staging folder.
  static bool holds(const std::filesystem::path& path);

  [[nodiscard]] std::filesystem::path files() const { return root_ / "files"; }

  /// Puts the staged files `names` into the target, and removes the files `obsolete` from it. Where that
  /// can't be one step, the last name is missing for as long as old and new files are mixed.
  void publish(std::span<const std::string> names, std::span<const std::string> obsolete);

 private:
  [[nodiscard]] std::string prefix_beside() const;
  void clear_abandoned(const std::filesystem::path& folder, const std::string& prefix) const;
  bool exchange_folder(std::span<const std::string> obsolete);
  void rename_files(const std::filesystem::path& from, std::span<const std::string> names,
                    std::span<const std::string> obsolete) const;
  void replace_files(std::span<const std::string> names, std::span<const std::string> obsolete) const;

  std::filesystem::path target_;
  std::string scope_;
  std::filesystem::path root_;
  File lock_;
};

}  // namespace fst
