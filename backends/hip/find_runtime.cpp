#include "backends/hip/find_runtime.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <sstream>
#include <vector>

#include "fst/error.hpp"

namespace fst::gpu {
namespace {

using Path = std::filesystem::path;

/// Wheels rename the libraries that they bundle, so only the start of the name is certain.
Path runtime_in_process() {
  Path found;
  const auto visit = [](dl_phdr_info* library, std::size_t, void* result) {
    const Path path = library->dlpi_name;
    if (!path.filename().native().starts_with("libamdhip64")) return 0;
    *static_cast<Path*>(result) = path;
    return 1;
  };
  dl_iterate_phdr(visit, &found);
  return found;
}

/// Those of a folder's entries whose names start so, the highest version first.
std::vector<Path> versions_in(const Path& folder, std::string_view start) {
  std::vector<Path> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename().native().starts_with(start)) found.push_back(entry->path());
  }
  std::ranges::sort(found, [](const Path& a, const Path& b) { return strverscmp(a.c_str(), b.c_str()) > 0; });
  return found;
}

/// The folders of a variable. An empty one is left out: the working directory plays no part.
std::vector<Path> folders_of(const char* variable) {
  const char* value = secure_getenv(variable);
  std::istringstream list(value != nullptr ? value : "");
  std::vector<Path> folders;
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  return folders;
}

/// Those of TheRock's wheels whose command is on PATH, which is how the build finds them too.
std::vector<Path> wheel_roots() {
  std::vector<Path> roots;
  for (const Path& scripts : folders_of("PATH")) {
    if (std::error_code ignored; !std::filesystem::exists(scripts / "rocm-sdk", ignored)) continue;
    for (const Path& python : versions_in(scripts / "../lib", "python"))
      roots.push_back(python / "site-packages/_rocm_sdk_core");
  }
  return roots;
}

/// In order of preference: what the user named, AMD's packages, and last the distribution's, which are older.
std::vector<Path> installed_runtimes() {
  std::vector<Path> folders = folders_of("LD_LIBRARY_PATH");
  for (const auto& roots :
       {folders_of("ROCM_PATH"), wheel_roots(), std::vector<Path>{"/opt/rocm", "/opt/rocm/core"},
        versions_in("/opt/rocm", "core-"), versions_in("/opt", "rocm-"), folders_of("CONDA_PREFIX")}) {
    for (const Path& root : roots) folders.push_back(root / "lib");
  }
  std::vector<Path> runtimes;
  for (const Path& folder : folders) {
    for (Path& file : versions_in(folder, "libamdhip64.so")) runtimes.push_back(std::move(file));
  }
  // The loader searches the system's folders only for a whole name.
  constexpr int last_major_version = 12;
  for (int major = last_major_version; major >= 5; --major)
    runtimes.emplace_back("libamdhip64.so." + std::to_string(major));
  runtimes.emplace_back("libamdhip64.so");
  return runtimes;
}

HipLibrary opened(void* handle) {
  link_map* library = nullptr;
  dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&library));
  return {handle, library->l_name};
}

}  // namespace

HipLibrary open_hip_library() {
  if (const Path loaded = runtime_in_process(); !loaded.empty()) {
    if (void* handle = dlopen(loaded.c_str(), RTLD_LAZY | RTLD_NOLOAD)) return opened(handle);
    throw Error(Failure::unavailable,
                "the process has the HIP runtime " + loaded.native() + ", but out of reach");
  }
  std::string first_fault;
  for (const Path& runtime : installed_runtimes()) {
    if (void* handle = dlopen(runtime.c_str(), RTLD_NOW | RTLD_LOCAL)) return opened(handle);
    const std::string fault = dlerror();
    const bool is_absent = !runtime.has_parent_path() && fault.starts_with(runtime.native() + ":");
    if (first_fault.empty() && !is_absent) first_fault = runtime.native() + " does not load: " + fault;
  }
  throw Error(Failure::unavailable,
              (first_fault.empty() ? "no HIP runtime (libamdhip64) was found" : first_fault) +
                  "; install ROCm, or set ROCM_PATH to its folder");
}

}  // namespace fst::gpu
