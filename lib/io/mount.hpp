// The kind of file system that a file is on, as far as that changes how it is read.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "sys/file.hpp"

namespace fst {

struct Mount {
  enum class Kind : std::uint8_t {
    disk,    ///< or anything unknown
    memory,  ///< tmpfs
    /// Fetches just what is asked for, so it is best read like a disk, with many requests at once.
    network,
    /// Starts a download at each read that doesn't follow the last one on its descriptor, and runs far ahead.
    streaming,
  };

  Kind kind = Kind::disk;
  std::string type;  ///< such as "fuse.rclone"; empty unless it is one of the last two kinds

  /// Many of these make up inode numbers as they go, and all get a new device number when they are mounted
  /// again, which an automounter does unasked.
  [[nodiscard]] bool renumbers_files() const { return kind == Kind::network || kind == Kind::streaming; }
};

Mount mount_of(const File& file);

/// The FUSE mount with this st_dev, by the text of /proc/self/mountinfo.
Mount find_fuse_mount(std::string_view mountinfo, std::uint64_t device);

}  // namespace fst
