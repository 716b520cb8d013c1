#include "io/hipfile_search.hpp"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>
#include <vector>

#include "sys/fail.hpp"
#include "sys/needed_libraries.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr const char* hipfile_name = "libhipfile.so.0";
constexpr const char* hip_runtime_stem = "libamdhip64";
constexpr const char* hsa_runtime_stem = "libhsa-runtime64";

/// The path of a loaded library whose name starts so; empty if there is none. Wheels change the rest.
std::filesystem::path loaded_library(std::string_view stem) {
  struct Search {
    std::string_view stem;
    const char* found = "";
  } search{stem};
  const auto visit = [](dl_phdr_info* library, std::size_t, void* argument) {
    auto& wanted = *static_cast<Search*>(argument);
    const std::string_view path = library->dlpi_name;
    if (!path.substr(path.rfind('/') + 1).starts_with(wanted.stem)) return 0;
    wanted.found = library->dlpi_name;
    return 1;
  };
  dl_iterate_phdr(visit, &search);
  return search.found;
}

/// Whether the loader would take a library that the process has already for this name.
bool loader_has(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle != nullptr) dlclose(handle);
  return handle != nullptr;
}

/// In order of preference. The loader can't do this search, since it tells of a file only once it has run it.
std::vector<std::string> installed_hipfiles() {
  if (const auto loaded = loaded_library("libhipfile"); !loaded.empty()) return {loaded};
  const std::string named = environment("LD_LIBRARY_PATH").value_or("");
  std::vector<std::filesystem::path> folders;
  for (const std::string_view folder : split(named, ':')) folders.emplace_back(folder);
  folders.push_back(loaded_library(hip_runtime_stem).parent_path());
  if (const auto root = environment("ROCM_PATH")) folders.emplace_back(*root + "/lib");
  folders.insert(folders.end(), {"/opt/rocm/lib", "/opt/rocm/core/lib", "/usr/local/lib"});
  folders.push_back(loaded_library("libc.so").parent_path());  // the distribution's own folder

  std::vector<std::string> found;
  for (const std::filesystem::path& folder : folders) {
    std::error_code ignored;
    if (!folder.empty() && std::filesystem::exists(folder / hipfile_name, ignored))
      found.push_back(folder / hipfile_name);
  }
  if (found.empty()) {
    fail(Failure::unavailable,
         "{} was not found. Install it (ROCm 7.2 or later), and set ROCM_PATH or put it on LD_LIBRARY_PATH",
         hipfile_name);
  }
  return found;
}

void check_brings_no_runtime(const std::string& hipfile) {
  for (const std::string& needed : needed_libraries(hipfile)) {
    const std::string name = std::filesystem::path(needed).filename();
    if (!(name.starts_with(hip_runtime_stem) || name.starts_with(hsa_runtime_stem)) || loader_has(needed))
      continue;
    const std::string ours = loaded_library(hip_runtime_stem);
    fail(Failure::unavailable,
         "{} needs {}, but this process uses {}, and a second HIP runtime would break both. Put the hipFile "
         "of "
         "that ROCm on LD_LIBRARY_PATH",
         printable(hipfile), printable(needed), ours.empty() ? "another runtime" : printable(ours));
  }
}

}  // namespace

void require_hipfile() { installed_hipfiles(); }

std::string find_fitting_hipfile() {
  std::string first_reason;
  for (const std::string& hipfile : installed_hipfiles()) {
    try {
      check_brings_no_runtime(hipfile);
      return hipfile;
    } catch (const Error& error) {
      if (first_reason.empty()) first_reason = error.what();
    }
  }
  fail(Failure::unavailable, "{}", first_reason);
}

}  // namespace fst
