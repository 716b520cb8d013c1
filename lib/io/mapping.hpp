// Reading through a file's mapping, which takes less CPU time than a read does, and no system call a row.
#pragma once

#include <cstddef>
#include <functional>

#include "io/open_file.hpp"

namespace fst {

/// Touching a mapping past a file's new end, or where the disk fails, raises SIGBUS. While any guard lives,
/// that is an error in visit(), unless the program handles the signal itself: its handler is never displaced.
/// A guard belongs to the thread that made it, in which it unblocks the signal.
class MappingGuard {
 public:
  MappingGuard();
  MappingGuard(const MappingGuard&) = delete;
  ~MappingGuard();

  /// Whether a fault would be caught now. A program may install a handler at any time.
  [[nodiscard]] bool is_armed() const;

  /// Calls `visitor` with the file's first byte. Throws Error (system), as for a failed read, if it faults;
  /// it is then abandoned without unwinding, so it must own nothing while it touches the file.
  void visit(const OpenFile& file, const std::function<void(const std::byte*)>& visitor) const;
};

}  // namespace fst
