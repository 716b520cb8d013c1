// Locks on bytes of a file that belong to one opening of it. Threads and processes exclude one another alike,
// and the kernel frees a lock when its file is closed, however the process ends.
#pragma once

#include "sys/file.hpp"

namespace fst {

constexpr Range all_bytes{0, INT64_MAX};

/// False if another holds any of them. Throws Error (system) on a file system without locks.
bool try_lock_bytes(const File& file, Range bytes);

/// False if they stayed locked for so long. Heeds check_cancelled.
bool lock_bytes(const File& file, Range bytes, double patience_seconds);

bool are_locked_by_another(const File& file, Range bytes);

}  // namespace fst
