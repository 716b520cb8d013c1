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
  if (error == EMFILE || error == ENFILE)
    fail(Failure::system, "{}: cannot write: {}. Raise `ulimit -n`.", printable(path), errno_text(error));
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  fail(Failure::system, "{}: cannot write: {}. {}", printable(path), errno_text(error),
       full ? "Free some space or choose another place." : "Check the folder, or choose another place.");
}

FileIdentity identity_in(const struct stat& status) {
  const auto nanoseconds = [](const timespec& time) { return (time.tv_sec * 1'000'000'000) + time.tv_nsec; };
  return {.device = status.st_dev,
          .inode = status.st_ino,
          .size = static_cast<std::uint64_t>(status.st_size),
          .modified_ns = nanoseconds(status.st_mtim),
          .changed_ns = nanoseconds(status.st_ctim),
          .attributes = {status.st_mode, status.st_uid, status.st_gid, status.st_nlink}};
}

/// Opening, unlike stat, makes NFS ask its server. It creates nothing.
bool is_still_at_its_path(const File& file) {
  const File found(::open(file.path().c_str(), O_WRONLY | O_CLOEXEC), file.path());
  if (found.descriptor() < 0 && errno != ENOENT) fail_write(file.path(), errno);
  return found.descriptor() >= 0 && found.identity().inode == file.identity().inode;
}

ReadBytes reader_of(const File& file) {
  return [&file](std::uint64_t offset, std::span<std::byte> into) { file.read(offset, into); };
}

Range text_range(const ReadBytes& read, std::uint64_t size, const std::string& path, Failure failure) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  std::string start(std::min<std::uint64_t>(size, byte_order_mark.size()), '\0');
  read(0, std::as_writable_bytes(std::span(start)));
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) {
    fail(failure, "{} is saved as UTF-16. Save it as UTF-8.", printable(path));
  }
  return {start == byte_order_mark ? start.size() : 0, size};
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
  const int descriptor =
      ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);  // so that it can be mapped
  if (descriptor < 0) fail_write(path, errno);
  return {descriptor, path};
}

FileIdentity File::identity() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_read(path_, 0, errno);
  return identity_in(status);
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

std::optional<FileIdentity> identity_at(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 ? std::optional(identity_in(status)) : std::nullopt;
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

TextFile open_text_file(const std::string& path, Failure failure) {
  File file = File::open(path, failure);
  const Range range = text_range(reader_of(file), file.identity().size, path, failure);
  return {std::move(file), range};
}

std::string read_text_file(const std::string& path, std::uint64_t limit_bytes, Failure failure) {
  const File file = File::open(path, failure);
  return read_text_through(reader_of(file), file.identity().size, path, limit_bytes, failure);
}

std::string read_text_through(const ReadBytes& read, std::uint64_t size, const std::string& path,
                              std::uint64_t limit_bytes, Failure failure) {
  const Range range = text_range(read, size, path, failure);
  if (size > limit_bytes) {
    fail(failure, "{} has {} bytes, over the limit of {} for such a file. Check that it is the right file.",
         printable(path), size, limit_bytes);
  }
  std::string text;
  text.reserve(range.size() + 128);  // a JSON parser's padding then needs no copy
  text.resize(range.size());
  read(range.begin, std::as_writable_bytes(std::span(text)));
  return text;
}

void replace_file(const std::string& path, std::string_view text) {
  replace_file(path, [&] { return std::string(std::exchange(text, {})); });
}

void replace_file(const std::string& path, const std::function<std::string()>& next_piece) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::is_other(fs::status(path, error))) {
    std::ofstream out(path);
    for (std::string piece; out && !(piece = next_piece()).empty();) out << piece;
    if (!out.flush()) fail_write(path, errno);
    return;
  }
  const std::string target = fs::weakly_canonical(path, error);  // keeps a symbolic link a link
  if (error) fail_write(path, error.value());
  const std::string temporary = fmt::format("{}.{}.tmp", target, ::gettid());
  const int descriptor = ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_write(path, errno);
  try {
    const File file(descriptor, path);
    std::uint64_t offset = 0;
    for (std::string piece; !(piece = next_piece()).empty(); offset += piece.size())
      file.write(offset, std::as_bytes(std::span(piece)));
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
      if (const int error = errno; error != EWOULDBLOCK) {
        remove_if_empty(file);
        fail(Failure::system, "{}: cannot lock: {}. Choose a file system that has locks.", printable(path),
             errno_text(error));
      }
      if (std::chrono::steady_clock::now() > deadline) {
        fail(Failure::system,
             "{}: another process has kept it locked for {:g} s. End that process, and try again.",
             printable(path), std::chrono::duration<double>(patience).count());
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    // Whoever held it before may have replaced or removed it.
    if (is_still_at_its_path(file)) return file;
  }
}

void remove_if_empty(const File& locked) {
  std::error_code ignored;
  if (is_still_at_its_path(locked) && locked.identity().size == 0)
    std::filesystem::remove(std::filesystem::canonical(locked.path(), ignored), ignored);
}

}  // namespace fst
