#include "checkpoint/hub.hpp"

#include <algorithm>
#include <filesystem>

#include "checkpoint/packed.hpp"
#include "checkpoint/paths.hpp"
#include "remote/hub_address.hpp"
#include "remote/hub_settings.hpp"
#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::uint64_t hub_record_limit_bytes = 4 * KiB;

/// The hub ignores letter case in a model's name, and the cache keeps the spelling that was downloaded.
std::optional<std::string> find_repository(const std::string& root, std::string_view id) {
  std::string wanted = "models";
  for (const std::string_view word : split(id, '/')) wanted.append("--").append(word);
  if (is_folder(path_in(root, wanted))) return path_in(root, wanted);
  if (!is_folder(root)) return std::nullopt;
  for (const std::string& name : list_folder(root)) {
    if (lower(name) == lower(wanted)) return path_in(root, name);
  }
  return std::nullopt;
}

std::string choose_snapshot(const std::string& repository, const std::string& revision,
                            Diagnostics& diagnostics) {
  const std::string snapshots = path_in(repository, "snapshots");
  const std::string ref = path_in(repository, "refs/" + (revision.empty() ? "main" : revision));
  std::string commit = revision;
  if (!is_missing(ref)) commit = trim(read_text_file(ref, hub_record_limit_bytes, Failure::checkpoint));

  const auto all = is_folder(snapshots) ? list_folder(snapshots) : std::vector<std::string>();
  std::vector<std::string> matching;
  std::vector<std::string> shown;
  for (const std::string& name : all) {
    if (name == commit) return path_in(snapshots, name);
    if (name.starts_with(lower(commit))) matching.push_back(name);
    shown.push_back(printable(name));
  }
  if (matching.size() == 1) {
    if (commit.empty())
      diagnostics.note("snapshot-chosen",
                       "the cache has no 'main' for this model; using its only snapshot, " + shown[0]);
    return path_in(snapshots, matching[0]);
  }
  fail(Failure::checkpoint, "{} has {} snapshot for revision {}. {}", printable(repository),
       matching.empty() ? "no" : "more than one", quote(revision.empty() ? "main" : revision),
       all.empty()
           ? "Download the model again."
           : fmt::format("Download it, or choose with org/name@COMMIT among {}.", join(shown, ", ", 20)));
}

std::optional<std::string> as_sha256(std::string_view text) {
  std::string hex = lower(trim(text));
  if (hex.size() != 64 || hex.find_first_not_of("0123456789abcdef") != std::string::npos) return std::nullopt;
  return hex;
}

}  // namespace

std::optional<std::string> find_cached_model(const std::string& id, const std::string& revision,
                                             Diagnostics& diagnostics) {
  const std::optional<std::string> repository = find_repository(hub_cache_root(), id);
  return repository ? std::optional(choose_snapshot(*repository, revision, diagnostics)) : std::nullopt;
}

std::optional<std::string> find_snapshot(const std::string& path, Diagnostics& diagnostics) {
  if (is_present(path)) {
    const bool is_repository =
        path.find("models--") != std::string::npos && is_folder(path_in(path, "snapshots"));
    return is_repository ? std::optional(choose_snapshot(path, "", diagnostics)) : std::nullopt;
  }
  const std::size_t at = path.find('@');
  const std::string id = path.substr(0, at);
  const std::string revision = at == std::string::npos ? "" : path.substr(at + 1);
  if (!is_hub_name(id, 2) || (at != std::string::npos && !is_hub_name(revision, SIZE_MAX)))
    return std::nullopt;

  if (auto snapshot = find_cached_model(id, revision, diagnostics)) return snapshot;
  if (id.ends_with(".safetensors") || id.ends_with(packed_extension) || id.ends_with(".json"))
    return std::nullopt;
  fail(Failure::checkpoint,
       "{}: no such file or folder, and no such model in the Hugging Face cache at {}. Check the path, or "
       "run `hf download {}`. hf://{} loads it from the hub.",
       printable(path), printable(hub_cache_root()), id, printable(path));
}

std::optional<std::string> recorded_sha256(const std::string& path) {
  namespace fs = std::filesystem;
  // The first link into blobs/ only: a blob can be a second link, to a name that is a hash of another kind.
  fs::path link = path;
  for (int hops = 0; hops < 8; ++hops) {
    const std::optional<std::string> target = link_target(link);
    if (!target) break;
    link = link.parent_path() / *target;
    if (link.parent_path().filename() == "blobs") return as_sha256(link.filename().native());
  }
  // `hf download --local-dir` keeps three lines for each file: commit, etag and time.
  const fs::path file = fs::absolute(path).lexically_normal();
  for (fs::path root = file; root.has_relative_path();) {
    root = root.parent_path();
    const std::string record =
        (root / ".cache/huggingface/download" / file.lexically_relative(root)).native() + ".metadata";
    if (std::error_code ignored; !fs::is_regular_file(record, ignored)) continue;
    const std::string text = read_text_file(record, hub_record_limit_bytes, Failure::checkpoint);
    for (const std::string_view line : split(text, '\n')) {
      if (auto hash = as_sha256(line)) return hash;
    }
    break;
  }
  return std::nullopt;
}

}  // namespace fst
