// Preloaded into fst-load, to make the file system misbehave as FST_FAULT says.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdlib>
#include <string_view>

namespace {

constexpr off_t past_the_header = 1 << 20;

bool fault_is(std::string_view name) {
  const char* fault = std::getenv("FST_FAULT");
  return fault != nullptr && fault == name;
}

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  const bool direct = (flags & O_DIRECT) != 0;
  if (direct && fault_is("direct-open")) return errno = EINVAL, -1;
  return real<int(const char*, int, int)>("open")(path, flags, mode);
}

extern "C" ssize_t pread(int descriptor, void* buffer, size_t bytes, off_t offset) {
  if (fault_is("direct-read") && (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0) return errno = EINVAL, -1;
  if (fault_is("read-error") && offset >= past_the_header) return errno = EIO, -1;
  return real<decltype(pread)>("pread")(descriptor, buffer, bytes, offset);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
