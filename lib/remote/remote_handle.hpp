#pragma once

#include <memory>

#include "io/source.hpp"
#include "remote/remote_file.hpp"

namespace fst {

/// For synchronous reads of a pinned file, from `copy` if there is one. Small reads that follow one another
/// are served by ever larger requests, and a large read by several at once.
std::unique_ptr<FileHandle> make_remote_handle(RemoteFile& file, std::unique_ptr<FileHandle> copy);

}  // namespace fst
