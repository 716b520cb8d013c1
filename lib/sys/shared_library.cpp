#include "sys/shared_library.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

std::filesystem::path own_folder() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&own_folder), &self);
  std::error_code ignored;
  return std::filesystem::absolute(self.dli_fname, ignored).parent_path();
}

// Taken at load time, since the path may be relative to a working directory that changes later.
const std::filesystem::path plugin_folder = own_folder() / "fst";

}  // namespace

SharedLibrary::SharedLibrary(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) fail(Failure::unavailable, "{}", printable(dlerror()));
}

SharedLibrary SharedLibrary::plugin(const std::string& file_name) {
  const std::filesystem::path path = plugin_folder / file_name;
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) {
    fail(Failure::unavailable, "this build has no {}; install its toolkit and build fst again", file_name);
  }
  return SharedLibrary(path);
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(Failure::unavailable, "{}", printable(dlerror()));
  return address;
}

}  // namespace fst
