#include "devices/plugin.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "fst/system.hpp"
#include "sys/fail.hpp"

namespace fst {
namespace {

/// fst-bench has a copy of this code, so libfst is found by something that only it holds: the version's text.
std::filesystem::path library_folder() {
  Dl_info library{};
  dladdr(version().data(), &library);  // NOLINT(bugprone-suspicious-stringview-data-usage)
  std::error_code ignored;
  return std::filesystem::absolute(library.dli_fname, ignored).parent_path();
}

// Taken at load time, since the path may be relative to a working directory that changes later.
const std::filesystem::path plugin_folder = library_folder() / "fst";

}  // namespace

SharedLibrary open_plugin(const std::string& file_name) {
  const std::filesystem::path path = plugin_folder / file_name;
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) {
    fail(Failure::unavailable, "this build has no {}; install its toolkit and build fst again", file_name);
  }
  return SharedLibrary(path);
}

}  // namespace fst
