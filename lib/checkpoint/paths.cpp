#include "checkpoint/paths.hpp"

#include <algorithm>
#include <filesystem>

#include "checkpoint/hub.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

namespace fs = std::filesystem;

namespace {

class LocalTree final : public FileTree {
 public:
  [[nodiscard]] const Source& source() const override { return local_source(); }
  [[nodiscard]] bool is_remote() const override { return false; }
  [[nodiscard]] bool is_folder(const std::string& path) const override { return fst::is_folder(path); }
  [[nodiscard]] bool is_present(const std::string& path) const override { return fst::is_present(path); }
  [[nodiscard]] bool is_missing(const std::string& path) const override { return fst::is_missing(path); }

  [[nodiscard]] std::optional<std::uint64_t> size_of(const std::string& path) const override {
    std::error_code error;
    const std::uint64_t size = fs::file_size(path, error);
    return error ? std::nullopt : std::optional(size);
  }

  [[nodiscard]] std::optional<std::vector<std::string>> list(const std::string& folder) const override {
    return list_folder(folder);
  }

  [[nodiscard]] std::optional<std::string> recorded_sha256(const std::string& path) const override {
    return fst::recorded_sha256(path);
  }
};

}  // namespace

std::shared_ptr<const FileTree> local_tree() {
  static const auto* tree = new LocalTree;  // never destroyed, since a thread may still load at exit
  return {std::shared_ptr<void>(), tree};
}

std::string path_in(const std::string& folder, std::string_view name) {
  if (folder == ".") return std::string(name);
  return fmt::format("{}{}{}", folder, folder.ends_with('/') ? "" : "/", name);
}

std::string folder_of(const std::string& path) {
  const std::string parent = fs::path(path).parent_path();
  return parent.empty() ? "." : parent;
}

std::string file_name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

bool is_folder(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool is_present(const std::string& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type() != fs::file_type::not_found;
}

bool is_missing(const std::string& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type() == fs::file_type::not_found;
}

std::optional<std::string> link_target(const std::string& path) {
  std::error_code error;
  std::string target = fs::read_symlink(path, error);
  return error ? std::nullopt : std::optional(std::move(target));
}

std::string describe_missing(const std::string& path, std::string_view name) {
  const std::optional<std::string> target = link_target(path);
  return printable(name) + (target ? fmt::format(" (a dangling link to {})", printable(*target)) : "");
}

std::vector<std::string> list_folder(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    std::string name = file_name_of(entry->path());
    if (!name.starts_with('.')) names.push_back(std::move(name));
  }
  if (error) {
    fail(Failure::checkpoint, "{}: cannot list the folder: {}. Check the path and its permissions.",
         printable(folder), error.message());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace fst
