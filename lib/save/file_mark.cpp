#include "save/file_mark.hpp"

#include <sys/stat.h>

#include <array>
#include <ctime>

#include "checkpoint/digest.hpp"
#include "save/source_files.hpp"

namespace fst {

namespace fs = std::filesystem;

namespace {

/// Odd, so that no rounded time is a mark.
std::int64_t mark_of(std::string_view name) {
  return static_cast<std::int64_t>(Digest().add(name).value() % 1'000'000'000) | 1;
}

}  // namespace

void mark_as_saved(const File& file, std::string_view name) {
  // A second back, so that the time is never in the future.
  const std::array<timespec, 2> times = {{{0, UTIME_OMIT}, {std::time(nullptr) - 1, mark_of(name)}}};
  ::futimens(file.descriptor(), times.data());
}

bool is_marked_as_saved(const fs::path& folder, const std::string& name) {
  struct stat status{};
  return ::lstat((folder / name).c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
         status.st_mtim.tv_nsec == mark_of(name);
}

std::vector<std::string> marked_files_in(const fs::path& folder, const std::string& subfolder) {
  std::vector<std::string> marked;
  std::size_t entries_left = 2 * most_entries_in_subfolder;  // room for what the user has added
  std::error_code gone;  // another rank's process may be removing the same
  for (fs::recursive_directory_iterator
           entry(folder / subfolder, fs::directory_options::skip_permission_denied, gone),
       end;
       !gone && entry != end && entries_left-- > 0; entry.increment(gone)) {
    std::string name = entry->path().lexically_relative(folder);
    if (is_marked_as_saved(folder, name)) marked.push_back(std::move(name));
  }
  return marked;
}

}  // namespace fst
