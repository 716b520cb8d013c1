// Decides which of the processes that save to one folder may go on.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "sys/file.hpp"

namespace fst {

/// In the name of everything that a save keeps hidden while it runs.
constexpr std::string_view staging_mark = ".fst-staging-";

/// How the name of such a thing starts if it lies beside the target. In the target it starts with the mark.
std::string staging_prefix_beside(const std::filesystem::path& target);

/// The right to write one rank of a folder, or all of it. The kernel takes it back if the process dies.
class FolderLock {
 public:
  /// Throws Error (usage) if another save holds any of the same ranks. `target` is absolute, with no links in
  /// it, and need not exist.
  FolderLock(std::filesystem::path target, std::optional<unsigned> rank);

  /// To be called again before the target is changed, since it may have been made in the meantime.
  void lock_inside();

  [[nodiscard]] const std::filesystem::path& target() const { return target_; }
  [[nodiscard]] std::optional<unsigned> rank() const { return rank_; }

  /// False on a file system without locks.
  [[nodiscard]] bool is_held() const { return beside_.is_held() || inside_.is_held(); }

 private:
  /// Has a byte for each rank, so that one call takes any of them or fails. The last to leave removes it.
  class LockFile {
   public:
    LockFile() = default;
    LockFile(const LockFile&) = delete;
    LockFile& operator=(const LockFile&) = delete;
    ~LockFile();

    /// False if another holds some of the ranks. Where the file can't be made or locked, nothing is held.
    bool take(const std::filesystem::path& path, std::optional<unsigned> rank);
    [[nodiscard]] bool is_held() const { return file_.descriptor() >= 0; }

   private:
    File file_;
  };

  void take(LockFile& file, const std::filesystem::path& path) const;

  std::filesystem::path target_;
  std::optional<unsigned> rank_;
  LockFile beside_;  ///< stays in its place while the target appears or is exchanged
  LockFile inside_;  ///< for processes that can't write to the parent, or see another, as in a container
};

}  // namespace fst
