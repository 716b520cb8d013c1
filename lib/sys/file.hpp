#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "fst/error.hpp"

namespace fst {

/// Enough to notice that a path names another file, or that the file was written to.
struct FileIdentity {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::uint64_t size = 0;
  std::int64_t modified_ns = 0;

  bool operator==(const FileIdentity&) const = default;
};

/// An open file. Failed reads and writes throw Error (system) with the path.
class File {
 public:
  File() = default;
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  /// Opens a regular file without ever blocking. A missing or unreadable path, a FIFO, a device or a folder
  /// throws `failure`.
  static File open(const std::string& path, Failure failure);

  /// Opens for writing, creating the file if it is missing and keeping its contents if not.
  static File open_for_writing(const std::string& path);

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] FileIdentity identity() const;

  /// Fills all of `into`; a file that ends before that is an error.
  void read(std::uint64_t offset, std::span<std::byte> into) const;
  void write(std::uint64_t offset, std::span<const std::byte> bytes) const;
  void sync() const;

 private:
  int descriptor_ = -1;
  std::string path_;
};

/// Throws for a read that gave `error` (an errno), or 0 for an end of file, where bytes were expected.
[[noreturn]] void fail_read(const std::string& path, std::uint64_t offset, int error);

/// A whole text file, less any UTF-8 byte order mark. One that is larger than `limit_bytes`, or is UTF-16,
/// throws `failure`.
std::string read_text_file(const std::string& path, std::uint64_t limit_bytes, Failure failure);

/// Puts `text` at `path` so that a crash leaves the old file or the new one. A pipe or device is written to.
void replace_file(const std::string& path, std::string_view text);

/// Waits until no other process holds the path, and holds it while the result lives, until replace_file is
/// called on it. A missing file is made, empty. Throws Error (system) if one holder outlasts `patience`.
File lock_file(const std::string& path, std::chrono::milliseconds patience);

}  // namespace fst
