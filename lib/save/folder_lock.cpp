#include "save/folder_lock.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

namespace fs = std::filesystem;

namespace {

struct ByteRange {
  off_t start = 0;
  off_t length = 0;  ///< 0 for all that follow
};

/// Every user of a lock file shares this byte, so whoever gets it alone may remove the file.
constexpr ByteRange presence{0, 1};

ByteRange bytes_of_ranks(std::optional<unsigned> rank) {
  return rank ? ByteRange{off_t{1} + *rank, 1} : ByteRange{1, 0};
}

/// Gives 0 or an errno. These locks belong to the open file, so they also keep two threads apart.
int set_lock(const File& file, short type, ByteRange range, int command = F_OFD_SETLK) {
  struct flock request{.l_type = type, .l_whence = SEEK_SET, .l_start = range.start, .l_len = range.length};
  while (::fcntl(file.descriptor(), command, &request) != 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

bool still_has_its_name(const File& file) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file.descriptor(), &opened) == 0 && ::lstat(file.path().c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

/// Nothing if the folder is missing or can't be written.
std::optional<File> open_lock_file(const fs::path& path) {
  constexpr int flags = O_RDWR | O_CLOEXEC | O_NOFOLLOW;
  while (true) {
    if (const int made = ::open(path.c_str(), flags | O_CREAT | O_EXCL, DEFFILEMODE); made >= 0) {
      ::fchmod(made, DEFFILEMODE);  // other users who may save here must be able to lock it
      return File(made, path);
    }
    if (errno != EEXIST) break;
    if (const int found = ::open(path.c_str(), flags); found >= 0) return File(found, path);
    if (errno != ENOENT) break;
  }
  if (errno == ENOENT || errno == EACCES || errno == EPERM || errno == EROFS) return std::nullopt;
  throw fs::filesystem_error("lock", path, std::error_code(errno, std::generic_category()));
}

}  // namespace

std::string staging_prefix_beside(const fs::path& target) {
  constexpr std::size_t room_in_a_name = 220;
  return fmt::format(".{}{}", target.filename().string().substr(0, room_in_a_name), staging_mark);
}

bool FolderLock::LockFile::take(const fs::path& path, std::optional<unsigned> rank) {
  constexpr int most_tries = 100;
  for (int tries = 0; tries < most_tries; ++tries) {
    std::optional<File> file = open_lock_file(path);
    if (!file) return true;
    // This waits only while the last user removes the file.
    if (set_lock(*file, F_RDLCK, presence, F_OFD_SETLKW) != 0) {
      ::unlink(path.c_str());  // the file system has no locks
      return true;
    }
    if (!still_has_its_name(*file)) continue;
    file_ = std::move(*file);
    return set_lock(file_, F_WRLCK, bytes_of_ranks(rank)) == 0;
  }
  return false;
}

FolderLock::LockFile::~LockFile() {
  if (!is_held()) return;
  set_lock(file_, F_UNLCK, {});  // first, or two that leave together would each see the other
  if (set_lock(file_, F_WRLCK, presence) == 0 && still_has_its_name(file_)) ::unlink(file_.path().c_str());
  set_lock(file_, F_UNLCK, {});  // closing would not do if a forked child has the file open too
}

FolderLock::FolderLock(fs::path target, std::optional<unsigned> rank)
    : target_(std::move(target)), rank_(rank) {
  fs::create_directories(target_.parent_path());
  take(beside_, target_.parent_path() / (staging_prefix_beside(target_) + "lock"));
  lock_inside();
}

void FolderLock::lock_inside() {
  if (!inside_.is_held()) take(inside_, target_ / (std::string(staging_mark) + "lock"));
}

void FolderLock::take(LockFile& file, const fs::path& path) const {
  if (file.take(path, rank_)) return;
  fail(Failure::usage,
       "another process is saving the same ranks to {}. Let it finish, or choose another folder.",
       printable(target_.string()));
}

}  // namespace fst
