#include "save/staging.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <set>
#include <vector>

#include "checkpoint/file_name.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

namespace fs = std::filesystem;

namespace {

constexpr std::string_view whole_scope = "all";
constexpr std::size_t most_links = 10'000;

void sync_folder(const fs::path& path) {
  const File folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), path);
  if (folder.descriptor() >= 0) folder.sync();  // a parent can be writable without being readable
}

/// The subfolders that hold these files, each before the one that holds it.
std::set<fs::path, std::greater<>> subfolders_of(std::span<const std::string> names) {
  std::set<fs::path, std::greater<>> subfolders;
  for (const std::string& name : names) {
    for (fs::path path = fs::path(name).parent_path(); !path.empty(); path = path.parent_path())
      subfolders.insert(path);
  }
  return subfolders;
}

void sync_folders(const fs::path& folder, std::span<const std::string> names) {
  for (const fs::path& subfolder : subfolders_of(names)) sync_folder(folder / subfolder);
  sync_folder(folder);
}

/// Those of the names that lie in a subfolder, as seen from there.
std::vector<std::string> names_within(const std::string& subfolder, std::span<const std::string> names) {
  const std::string prefix = subfolder + '/';
  std::vector<std::string> within;
  for (const std::string& name : names) {
    if (name.starts_with(prefix)) within.push_back(name.substr(subfolder.size() + 1));
  }
  return within;
}

[[noreturn]] void refuse_unlocked_staging(const fs::path& root) {
  fail(
      Failure::usage,
      "{} belongs to another save of the same ranks, which may still be running. Let it finish or, if it has "
      "ended, remove that folder.",
      printable(root.string()));
}

/// Whether they name the same part of a rank, packed and not.
bool is_other_form_of(const std::string& name, const std::string& other) {
  return name != other && rank_part_in(name) && rank_part_in(name) == rank_part_in(other);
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
  const std::set<std::string_view> skipped(left_out.begin(), left_out.end());
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (skipped.contains(name.native())) continue;
    if (links_left-- == 0) return false;
    std::error_code error;
    if (fs::is_directory(entry.symlink_status())) {
      fs::create_directory(copy / name, error);
      if (error || !mirror_folder(entry, copy / name, names_within(name, left_out), links_left)) return false;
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

Staging::Staging(const FolderLock& lock)
    : target_(lock.target()),
      scope_(lock.rank() ? fmt::format("rank-{}", *lock.rank()) : whole_scope),
      files_name_(fmt::format("files-{:08x}", std::random_device()())) {
  if (lock.is_held()) {
    std::error_code gone;  // several ranks may clear the same leftovers at once
    for (const fs::path& abandoned : overlapping_folders()) fs::remove_all(abandoned, gone);
  }
  root_ = fs::exists(target_) ? target_ / (std::string(staging_mark) + scope_)
                              : target_.parent_path() / (staging_prefix_beside(target_) + scope_);
  if (!fs::create_directory(root_)) refuse_unlocked_staging(root_);
  try {
    // Each process makes its folder before it looks for others, so of two at least one sees the other.
    for (const fs::path& other : lock.is_held() ? std::vector<fs::path>() : overlapping_folders()) {
      if (other != root_) refuse_unlocked_staging(other);
    }
    fs::create_directory(files());
  } catch (...) {
    ::rmdir(root_.c_str());
    throw;
  }
}

Staging::~Staging() {
  std::error_code ignored;
  fs::remove_all(files(), ignored);
  fs::remove_all(root_ / "replaced", ignored);
  fs::remove(root_, ignored);
}

bool Staging::holds(const fs::path& path) {
  return fs::weakly_canonical(path).string().find(staging_mark) != std::string::npos;
}

/// The staging folders of any of the same ranks. Those of other ranks are no concern, even if abandoned.
std::vector<fs::path> Staging::overlapping_folders() const {
  std::vector<fs::path> found;
  const auto look_in = [&](const fs::path& folder, std::string_view prefix) {
    std::error_code unlistable;
    for (const auto& entry : fs::directory_iterator(folder, unlistable)) {
      const std::string name = entry.path().filename();
      if (!name.starts_with(prefix)) continue;
      const std::string scope = name.substr(prefix.size());
      if (scope == scope_ || scope == whole_scope || (scope_ == whole_scope && scope.starts_with("rank-")))
        found.push_back(entry.path());
    }
  };
  look_in(target_, staging_mark);
  look_in(target_.parent_path(), staging_prefix_beside(target_));
  return found;
}

/// Swaps the target for the staged folder, having linked into it all that is to stay. False where that is
/// impossible (a mount point, NFS, a read-only parent) or would disturb the working directory.
bool Staging::exchange_folder(std::span<const std::string> names, std::span<const std::string> obsolete) {
  std::error_code error;
  if (fs::equivalent(target_, ".", error)) return false;
  const fs::path beside = target_.parent_path() / (staging_prefix_beside(target_) + scope_);
  if (std::rename(root_.c_str(), beside.c_str()) != 0) return false;
  root_ = beside;

  const auto written = subfolders_of(names);
  const auto cleared = subfolders_of(obsolete);
  std::vector<fs::path> subfolders;
  for (const auto& entry : fs::directory_iterator(target_)) {
    const std::string name = entry.path().filename();
    const bool changes = written.contains(name) || cleared.contains(name);
    if (fs::is_directory(entry.symlink_status()) && !changes) subfolders.emplace_back(name);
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
      if (is_other_form_of(name, last) && fs::remove(target_ / name)) sync_folder(target_);
    }
    const std::set<std::string_view> arriving(names.begin(), names.end());
    for (const std::string& name : obsolete) {
      // Old weights that have a second name would load with the new config.
      const bool is_weights =
          scope_ == whole_scope && (name.ends_with(".safetensors") || is_packed_name(name));
      if (is_weights || !arriving.contains(name)) fs::remove(target_ / name);
    }
    for (const std::string& name : names.first(names.size() - 1)) {
      fs::create_directories((target_ / name).parent_path());
      fs::rename(from / name, target_ / name);
    }
    sync_folders(target_, names);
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
    fs::create_directories((replaced / name).parent_path());
    std::error_code error;  // another rank has removed it, or the file system has no hard links
    fs::create_hard_link(target_ / name, replaced / name, error);
    if (!error) kept.push_back(name);
  }
  sync_folders(replaced, kept);
  try {
    rename_files(files(), names, obsolete);
  } catch (const std::exception&) {
    if (!kept.empty() && kept.size() == obsolete.size()) {
      std::ranges::partition(kept, [&](const std::string& name) {
        return name != names.back() && !is_other_form_of(name, names.back());
      });
      // Other ranks' processes rely on the config files that they found here.
      std::vector<std::string> arrived;
      std::ranges::copy_if(names, std::back_inserter(arrived), [&](const std::string& name) {
        return scope_ == whole_scope || rank_part_in(name).has_value();
      });
      rename_files(replaced, kept, arrived);
    }
    throw;
  }
}

void Staging::publish(std::span<const std::string> names, std::span<const std::string> obsolete,
                      bool may_exchange) {
  bool done = false;
  if (scope_ == whole_scope) sync_folders(files(), names);
  if (scope_ == whole_scope && !fs::exists(target_)) {
    fs::rename(files(), target_);
    done = true;
  } else if (scope_ == whole_scope && may_exchange) {
    done = exchange_folder(names, obsolete);
  }
  if (!done) replace_files(names, obsolete);
  for (const fs::path& subfolder : subfolders_of(obsolete))
    ::rmdir((target_ / subfolder).c_str());  // if empty
  sync_folder(target_.parent_path());
}

}  // namespace fst
