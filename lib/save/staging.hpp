// A hidden folder where files are written, and the renames that put them in place.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "save/folder_lock.hpp"

namespace fst {

/// Lies in the target folder or, while there is none, beside it, and is removed with this object. Failed
/// calls throw std::filesystem::filesystem_error.
class Staging {
 public:
  /// Stages the ranks of the lock, which must outlive this object. It clears what dead processes left of
  /// them. On a file system without locks it can't know them for dead, and throws Error (usage).
  explicit Staging(const FolderLock& lock);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  /// Whether a path leads through any staging folder.
  static bool holds(const std::filesystem::path& path);

  [[nodiscard]] std::filesystem::path files() const { return root_ / files_name_; }

  /// Puts the staged files `names` into the target, and removes the files `obsolete` from it. Both may be
  /// in subfolders. Where that can't be one step, the last name is missing for as long as old and new files
  /// are mixed.
  void publish(std::span<const std::string> names, std::span<const std::string> obsolete, bool may_exchange);

 private:
  [[nodiscard]] std::vector<std::filesystem::path> overlapping_folders() const;
  bool exchange_folder(std::span<const std::string> names, std::span<const std::string> obsolete);
  void rename_files(const std::filesystem::path& from, std::span<const std::string> names,
                    std::span<const std::string> obsolete) const;
  void replace_files(std::span<const std::string> names, std::span<const std::string> obsolete) const;

  std::filesystem::path target_;
  std::string scope_;
  std::filesystem::path root_;
  /// Random, so that where each host sees only its own locks, two processes still never share a file.
  std::string files_name_;
};

}  // namespace fst
