#include "save/staging.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <vector>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

namespace fs = std::filesystem;

namespace {

constexpr std::string_view staging_mark = ".fst-staging-";
constexpr std::string_view whole_scope = "all";
constexpr std::size_t most_links = 10'000;

void sync_folder(const fs::path& path) {
  const File folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), path);
  if (folder.descriptor() >= 0) folder.sync();  // a parent can be writable without being readable
}

/// The kernel drops a lock when its process dies. A missing file, or a file system without locks, gives
/// another error, and stops nothing.
void lock_or_refuse(const File& file, int mode, const fs::path& target) {
  if (::flock(file.descriptor(), mode | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail(Failure::usage,
         "another process is saving the same ranks to {}. Let it finish, or choose another folder.",
         printable(target.string()));
  }
}

bool exchange_names(const fs::path& a, const fs::path& b) {
  return ::renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE) == 0;
}

/// Gives the folder `copy` the owner and mode of `folder`, and hard links to all in it but `left_out`. False
/// where that is impossible, or would take more than `links_left`.
// NOLINTNEXTLINE(misc-no-recursion): bounded by the length of a path
bool mirror_folder(const fs::path& folder, const fs::path& copy, std::span<const std::string> left_out,
                   std::size_t& links_left) {
  struct stat old{};
  struct stat made{};
  if (::stat(folder.c_str(), &old) != 0 || ::stat(copy.c_str(), &made) != 0 || old.st_dev != made.st_dev ||
      ::access(folder.c_str(), R_OK | W_OK | X_OK) != 0) {
    return false;
  }
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (std::ranges::count(left_out, name.string()) > 0) continue;
    if (links_left-- == 0) return false;
    std::error_code error;
    if (fs::is_directory(entry.symlink_status())) {
      if (!fs::create_directory(copy / name, error) || !mirror_folder(entry, copy / name, {}, links_left))
        return false;
    } else {
      fs::create_hard_link(entry, copy / name, error);
      if (error && error != std::errc::file_exists) return false;
    }
  }
  if (::chown(copy.c_str(), old.st_uid, old.st_gid) != 0 ||
      ::chmod(copy.c_str(), old.st_mode & ALLPERMS) != 0)
    return false;
  sync_folder(copy);
  return true;
}

}  // namespace

Staging::Staging(fs::path target, std::optional<unsigned> rank)
    : target_(std::move(target)), scope_(rank ? fmt::format("rank-{}", *rank) : whole_scope) {
  const fs::path parent = target_.parent_path();
  fs::create_directories(parent);
  clear_abandoned(parent, prefix_beside());
  if (fs::exists(target_)) {
    clear_abandoned(target_, std::string(staging_mark));
    root_ = target_ / (std::string(staging_mark) + scope_);
  } else {
    root_ = parent / (prefix_beside() + scope_);
  }
  fs::create_directory(root_);
  lock_ = File::open_for_writing(root_ / "lock");
  lock_or_refuse(lock_, LOCK_EX, target_);
  fs::create_directory(files());
}

Staging::~Staging() {
  std::error_code ignored;
  fs::remove_all(files(), ignored);
  lock_ = {};  // NFS keeps a name for an open file, so its folder could not be removed
  fs::remove_all(root_, ignored);
}

bool Staging::holds(const fs::path& path) {
  return fs::weakly_canonical(path).string().find(staging_mark) != std::string::npos;
}

std::string Staging::prefix_beside() const {
  constexpr std::size_t room_in_a_name = 220;
  return fmt::format(".{}{}", target_.filename().string().substr(0, room_in_a_name), staging_mark);
}

/// Other ranks' staging is left alone even if it looks abandoned: their hosts' locks may not show here.
void Staging::clear_abandoned(const fs::path& folder, const std::string& prefix) const {
  for (const auto& entry : fs::directory_iterator(folder, fs::directory_options::skip_permission_denied)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(prefix)) continue;
    const std::string scope = name.substr(prefix.size());
    const bool overlaps =
        scope == scope_ || scope == whole_scope || (scope_ == whole_scope && scope.starts_with("rank-"));
    if (!overlaps) continue;
    // Several ranks may clear the same leftovers at once, so what has just gone is no error.
    std::error_code gone;
    const File held(::open((entry.path() / "lock").c_str(), O_RDONLY | O_CLOEXEC), name);
    lock_or_refuse(held, LOCK_SH, target_);
    fs::remove_all(entry.path(), gone);
  }
}

/// Swaps the target for the staged folder, having linked into it all that is to stay. False where that is
/// impossible (a mount point, NFS, a read-only parent) or would disturb the working directory.
bool Staging::exchange_folder(std::span<const std::string> obsolete) {
  std::error_code error;
  if (fs::equivalent(target_, ".", error)) return false;
  const fs::path beside = target_.parent_path() / (prefix_beside() + scope_);
  if (std::rename(root_.c_str(), beside.c_str()) != 0) return false;
  root_ = beside;

  std::vector<fs::path> subfolders;
  for (const auto& entry : fs::directory_iterator(target_)) {
    if (fs::is_directory(entry.symlink_status())) subfolders.push_back(entry.path().filename());
  }
  if (obsolete.empty() && !subfolders.empty()) return false;  // nothing can be lost, so leave them alone
  std::size_t links_left = most_links;
  if (!mirror_folder(target_, files(), obsolete, links_left) || !exchange_names(files(), target_))
    return false;
  // The mirrors only stand in for a moment: a program may be working in the real subfolders.
  for (const fs::path& name : subfolders) exchange_names(files() / name, target_ / name);
  sync_folder(target_);
  return true;
}

void Staging::rename_files(const fs::path& from, std::span<const std::string> names,
                           std::span<const std::string> obsolete) const {
  const std::string& last = names.back();
  const bool one_step = names.size() == 1 && std::ranges::count(obsolete, last) == std::ssize(obsolete);
  if (!one_step) {
    if (fs::remove(target_ / last)) sync_folder(target_);
    for (const std::string& name : obsolete) {
      if (std::ranges::count(names, name) == 0) fs::remove(target_ / name);
    }
    for (const std::string& name : names.first(names.size() - 1)) fs::rename(from / name, target_ / name);
    sync_folder(target_);
  }
  fs::rename(from / last, target_ / last);
  sync_folder(target_);
}

/// The old files keep a second name meanwhile, so that an error can put them back and a kill loses none.
void Staging::replace_files(std::span<const std::string> names, std::span<const std::string> obsolete) const {
  const fs::path replaced = root_ / "replaced";
  fs::create_directory(target_);
  fs::create_directory(replaced);
  std::vector<std::string> kept;
  for (const std::string& name : obsolete) {
    std::error_code error;  // another rank has removed it, or the file system has no hard links
    fs::create_hard_link(target_ / name, replaced / name, error);
    if (!error) kept.push_back(name);
  }
  sync_folder(replaced);
  try {
    rename_files(files(), names, obsolete);
  } catch (const std::exception&) {
    if (!kept.empty() && kept.size() == obsolete.size()) {
      std::ranges::partition(kept, [&](const std::string& name) { return name != names.back(); });
      // Other ranks' processes rely on the config files that they found here.
      rename_files(replaced, kept, scope_ == whole_scope ? names : names.last(1));
    }
    throw;
  }
}

void Staging::publish(std::span<const std::string> names, std::span<const std::string> obsolete) {
  bool done = false;
  if (scope_ == whole_scope && !fs::exists(target_)) {
    sync_folder(files());
    fs::rename(files(), target_);
    done = true;
  } else if (scope_ == whole_scope) {
    done = exchange_folder(obsolete);
  }
  if (!done) replace_files(names, obsolete);
  sync_folder(target_.parent_path());
}

}  // namespace fst
