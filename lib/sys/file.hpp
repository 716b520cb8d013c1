#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "fst/error.hpp"
#include "sys/numbers.hpp"

namespace fst {

/// Enough to notice that a path names another file, or that the file was written to.
struct FileIdentity {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::uint64_t size = 0;
  std::int64_t modified_ns = 0;
  /// The ctime. Every write moves it and nobody can set it back, but a rename or new attributes move it too.
  std::int64_t changed_ns = 0;
  std::array<std::uint64_t, 4> attributes{};  ///< the mode, owner, group and number of links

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

/// Of the file that a path leads to, without opening it; nothing if there is none.
std::optional<FileIdentity> identity_at(const std::string& path);

/// Throws for a read that gave `error` (an errno), or 0 for an end of file, where bytes were expected.
[[noreturn]] void fail_read(const std::string& path, std::uint64_t offset, int error);

struct TextFile {
  File file;
  Range range;  ///< all but any UTF-8 byte order mark
};

/// A file that is UTF-16 throws `failure`.
TextFile open_text_file(const std::string& path, Failure failure);

/// All the text of open_text_file. A file that is larger than `limit_bytes` throws `failure`.
std::string read_text_file(const std::string& path, std::uint64_t limit_bytes, Failure failure);

using ReadBytes = std::function<void(std::uint64_t offset, std::span<std::byte> into)>;

/// The same for a file of `size` bytes that is read in another way.
std::string read_text_through(const ReadBytes& read, std::uint64_t size, const std::string& path,
                              std::uint64_t limit_bytes, Failure failure);

/// Puts `text` at `path` so that a crash leaves the old file or the new one. A pipe or device is written to.
void replace_file(const std::string& path, std::string_view text);

/// The same for a text that comes in pieces, until an empty one.
void replace_file(const std::string& path, const std::function<std::string()>& next_piece);

/// Waits until no other process holds the path, and holds it while the result lives, until replace_file is
/// called on it. A missing file is made, empty. Throws Error (system) if one holder outlasts `patience`.
File lock_file(const std::string& path, std::chrono::milliseconds patience);

/// For the holder of a lock who has failed: removes the file if it is still empty, as lock_file makes it.
void remove_if_empty(const File& locked);

}  // namespace fst
