// Whether a local file is still the one whose header was read.
//
// A writer can set the mtime back, so the ctime decides. A chmod, a new link or a rename moves that too, and
// could hide a write. Until a checkpoint's data is first read, there are no old bytes that new ones could be
// mixed with, so those events are accepted then if the header is the same. Afterwards nothing is.
//
// A network or FUSE mount may give the same file new numbers. There, a file with other numbers is the same
// one if its size and both times are, and the bytes that it starts with.
#pragma once

#include <span>

#include "io/mount.hpp"
#include "io/source.hpp"
#include "sys/file.hpp"

namespace fst {

/// Opens a checkpoint file for plain reads. Throws Error (system) if it may have changed.
File reopen(const SourceFile& source);

/// Whether the path leads to a file that is in every way as expected, which doesn't take opening it.
bool looks_untouched(const SourceFile& source);

/// For two descriptors that were opened by one path.
bool is_same_file(const FileIdentity& one, const FileIdentity& other, const Mount& mount);

/// Ends the time in which these files' ctimes may move. Later calls change nothing.
void settle(std::span<const SourceFile> files);

}  // namespace fst
