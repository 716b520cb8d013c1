#include "sys/shared_library.hpp"

#include <dlfcn.h>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
SharedLibrary::SharedLibrary(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) fail(Failure::unavailable, "{}", printable(dlerror()));
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(Failure::unavailable, "{}", printable(dlerror()));
  return address;
}

}  // namespace fst
