// Whether a local file is still the one whose header was read.
//
// A writer can set the mtime back, so the ctime decides. A chmod, a new link or a rename moves that too, and
// could hide a write. Until a checkpoint's data is first read, there are no old bytes that new ones could be
// mixed with, so those events are accepted then if the header is the same. Afterwards nothing is.
#pragma once

#include <span>

#include "io/source.hpp"
#include "sys/file.hpp"

namespace fst {

/// Opens a checkpoint file for plain reads. Throws Error (system) if it may have changed.
File reopen(const SourceFile& source);

/// Ends the time in which these files' ctimes may move. Later calls change nothing.
void settle(std::span<const SourceFile> files);

}  // namespace fst
