#include "remote/byte_lock.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "sys/cancel.hpp"
#include "sys/fail.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

struct flock lock_on(Range bytes) {
  return {.l_type = F_WRLCK,
          .l_whence = SEEK_SET,
          .l_start = static_cast<off_t>(bytes.begin),
          .l_len = static_cast<off_t>(bytes.size())};
}

}  // namespace

bool try_lock_bytes(const File& file, Range bytes) {
  struct flock lock = lock_on(bytes);
  if (fcntl(file.descriptor(), F_OFD_SETLK, &lock) == 0) return true;
  const int error = errno;
  if (error == EAGAIN || error == EACCES || error == EINTR) return false;
  fail(Failure::system, "{}: cannot lock: {}. Choose a file system that has locks.", printable(file.path()),
       errno_text(error));
}

bool lock_bytes(const File& file, Range bytes, double patience_seconds) {
  for (const Stopwatch clock; !try_lock_bytes(file, bytes);) {
    if (clock.seconds() > patience_seconds) return false;
    sleep_unless_cancelled(std::clamp(clock.seconds() / 4, 0.001, 0.02));
  }
  return true;
}

bool are_locked_by_another(const File& file, Range bytes) {
  struct flock lock = lock_on(bytes);
  return fcntl(file.descriptor(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace fst
