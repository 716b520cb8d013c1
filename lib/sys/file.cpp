#include "sys/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <thread>
#include <utility>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

std::string_view kind_of_file(mode_t mode) {
  if (S_ISDIR(mode)) return "a folder";
  if (S_ISFIFO(mode)) return "a pipe (FIFO)";
  return S_ISSOCK(mode) ? "a socket" : "a device";
}

[[noreturn]] void fail_write(const std::string& path, int error) {
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  fail(Failure::system, "{}: cannot write: {}. {}", printable(path), errno_text(error),
       full ? "Free some space or choose another place." : "Check the folder, or choose another place.");
}

}  // namespace

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::open(const std::string& path, Failure failure) {
  struct stat status{};
  if (::stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    fail(failure, "{} is {}, not a regular file. Give the path of a file on disk.", printable(path),
         kind_of_file(status.st_mode));
  }
  // O_NONBLOCK, in case the path has just become a FIFO. io_uring would honour it, so it is cleared again.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const int error = errno;
    if (error == EMFILE || error == ENFILE) {
      fail(Failure::system, "{}: cannot open: {}. Raise `ulimit -n`.", printable(path), errno_text(error));
    }
    fail(error == EIO || error == ENOMEM ? Failure::system : failure, "{}: cannot open: {}. Check the {}.",
         printable(path), errno_text(error), error == EACCES ? "permissions" : "path");
  }
  ::fcntl(descriptor, F_SETFL, 0);
  return {descriptor, path};
}

File File::open_for_writing(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_write(path, errno);
  return {descriptor, path};
}

FileIdentity File::identity() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_read(path_, 0, errno);
  return {status.st_dev, status.st_ino, static_cast<std::uint64_t>(status.st_size),
          (status.st_mtim.tv_sec * 1'000'000'000) + status.st_mtim.tv_nsec};
}

void File::read(std::uint64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got = ::pread(descriptor_, into.data(), into.size(), static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) fail_read(path_, offset, got < 0 ? errno : 0);
    into = into.subspan(got);
    offset += got;
  }
}

void File::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t put = ::pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) fail_write(path_, errno);
    bytes = bytes.subspan(put);
    offset += put;
  }
}

void File::sync() const {
  if (::fsync(descriptor_) != 0) fail_write(path_, errno);
}

void fail_read(const std::string& path, std::uint64_t offset, int error) {
  if (error == 0) {
    fail(Failure::system,
         "{}: the file ends before byte {}: it was truncated while it was being read. Let whatever writes it "
         "finish, then try again.",
         printable(path), offset + 1);
  }
  fail(Failure::system, "{}: cannot read at offset {}: {}. Check the disk or mount (see dmesg).",
       printable(path), offset, errno_text(error));
}

std::string read_text_file(const std::string& path, std::uint64_t limit_bytes, Failure failure) {
  const File file = File::open(path, failure);
  const std::uint64_t size = file.identity().size;
  if (size > limit_bytes) {
    fail(failure, "{} has {} bytes, over the limit of {} for such a file. Check that it is the right file.",
         printable(path), size, limit_bytes);
  }
  std::string text;
  text.reserve(size + 128);  // a JSON parser's padding then needs no copy
  text.resize(size);
  file.read(0, std::as_writable_bytes(std::span(text)));
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    fail(failure, "{} is saved as UTF-16. Save it as UTF-8.", printable(path));
  }
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  return text;
}

void replace_file(const std::string& path, std::string_view text) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::is_other(fs::status(path, error))) {
    if (!(std::ofstream(path) << text << std::flush)) fail_write(path, errno);
    return;
  }
  const std::string target = fs::weakly_canonical(path, error);  // keeps a symbolic link a link
  if (error) fail_write(path, error.value());
  const std::string temporary = fmt::format("{}.{}.tmp", target, ::gettid());
  const int descriptor = ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_write(path, errno);
  try {
    const File file(descriptor, path);
    file.write(0, std::as_bytes(std::span(text)));
    file.sync();
    if (std::rename(temporary.c_str(), target.c_str()) != 0) fail_write(path, errno);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
}

File lock_file(const std::string& path, std::chrono::milliseconds patience) {
  while (true) {
    File file = File::open_for_writing(path);
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (::flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK) {
        fail(Failure::system, "{}: cannot lock: {}. Choose a file system that has locks.", printable(path),
             errno_text(errno));
      }
      if (std::chrono::steady_clock::now() > deadline) {
        fail(Failure::system,
             "{}: another process has kept it locked for {:g} s. End that process, and try again.",
             printable(path), std::chrono::duration<double>(patience).count());
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    // Whoever held it before may have replaced it.
    if (File::open_for_writing(path).identity().inode == file.identity().inode) return file;
  }
}

}  // namespace fst
