#include "checkpoint/folder.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>
#include <utility>

#include "checkpoint/listing.hpp"
#include "checkpoint/paths.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

FileSet indexed_set(const std::string& index_path) {
  if (is_missing(index_path)) {
    fail(Failure::checkpoint, "{} is missing. Download it again.", describe_missing(index_path, index_path));
  }
  FileSet set{.index = read_index(index_path), .index_path = index_path};
  const std::string folder = folder_of(index_path);
  for (const std::string& file : set.index->files) set.paths.push_back(path_in(folder, file));
  return set;
}

Folder::Folder(std::string path, std::string_view wanted_variant)
    : path_(std::move(path)), names_(list_folder(path_)) {
  for (const std::string& name : names_) {
    if (auto weights = classify_name(name, wanted_variant)) weights_.push_back(std::move(*weights));
  }
}

bool Folder::has(std::string_view name) const { return std::ranges::binary_search(names_, name); }

bool Folder::has_variant(std::string_view variant) const {
  return std::ranges::find(weights_, variant, &WeightsName::variant) != weights_.end();
}

std::vector<std::string> Folder::variants(std::string_view except) const {
  std::set<std::string> found;
  for (const WeightsName& weights : weights_) {
    if (weights.variant != except) found.insert(weights.variant);
  }
  return {found.begin(), found.end()};
}

std::vector<std::string> Folder::names_of(std::string_view variant, bool indexes) const {
  std::vector<std::string> names;
  for (const WeightsName& weights : weights_) {
    if (weights.variant == variant && weights.is_index == indexes) names.push_back(weights.name);
  }
  return names;
}

std::vector<std::string> Folder::unfinished_downloads() const {
  std::vector<std::string> found;
  for (const std::string& name : names_) {
    for (const std::string_view suffix : {".incomplete", ".part", ".crdownload", ".aria2"}) {
      if (name.ends_with(suffix)) found.push_back(name);
    }
  }
  return found;
}

std::string Folder::likely_variant() const {
  // vLLM copies the original's index beside the ranks that it saves.
  if (has_variant(ranks_variant) && names_of(default_variant, false).empty())
    return std::string(ranks_variant);
  if (has_variant(default_variant)) return std::string(default_variant);
  const std::vector<std::string> models = variants(adapter_variant);
  if (models.size() > 1) {
    fail(Failure::usage, "{} holds several variants: {}. Choose one with --variant.", printable(path_),
         list_names(models));
  }
  return models.empty() ? std::string(adapter_variant) : models[0];
}

/// Without an index, only the numbers in their names can tell that shards are missing.
void Folder::check_shard_numbers(const std::vector<std::string>& files) const {
  std::map<std::pair<std::string, std::string>, std::vector<ShardNumber>> series;
  for (const std::string& name : files) {
    if (const auto shard = shard_number_in(name)) series[{shard->before, shard->after}].push_back(*shard);
  }
  for (const auto& [pattern, shards] : series) {
    std::set<std::uint64_t> present;
    for (const ShardNumber& shard : shards) present.insert(shard.number);
    const ShardNumber& sample = shards[0];
    const std::uint64_t first = present.contains(0) ? 0 : 1;
    std::vector<std::string> missing;
    for (std::uint64_t i = 0; i < sample.total && missing.size() <= most_missing_shown; ++i) {
      if (present.contains(first + i)) continue;
      missing.push_back(
          printable(fmt::format("{}{:0{}}{}", sample.before, first + i, sample.digits, sample.after)));
    }
    if (missing.empty()) continue;
    fail(Failure::checkpoint,
         "{} has no index, and by the numbers in its files' names these shards are missing:{}\nDownload "
         "them, or name the files to load only those.",
         printable(path_), list_lines(missing));
  }
}

FileSet Folder::set_of(const std::string& variant, Catalog& catalog) const {
  std::vector<std::string> indexes = names_of(variant, true);
  if (std::ranges::count(indexes, "model.safetensors.index.json") > 0)
    indexes = {"model.safetensors.index.json"};
  if (indexes.size() > 1) {
    fail(Failure::usage, "{} holds several indexes: {}. Give the path of one.", printable(path_),
         list_names(indexes));
  }
  const std::vector<std::string> files = names_of(variant, false);
  if (indexes.empty()) {
    check_shard_numbers(files);
    FileSet set{.saved_ranks = variant == ranks_variant};
    for (const std::string& name : files) set.paths.push_back(path_in(path_, name));
    return set;
  }
  FileSet set = indexed_set(path_in(path_, indexes[0]));
  note_skipped(set, "not in the index", catalog, variant);
  const auto is_indexed = [&](const std::string& name) {
    return std::ranges::binary_search(set.index->files, name);
  };
  if (!files.empty() && std::ranges::none_of(files, is_indexed)) {
    set.hint =
        fmt::format(" The index may be stale: the folder holds {} instead, which load if named directly.",
                    list_names(files));
  }
  return set;
}

FileSet Folder::choose(std::string variant, Catalog& catalog) const {
  if (!has_weights()) fail_without_weights();
  if (variant.empty()) variant = likely_variant();
  if (!has_variant(variant)) {
    fail(Failure::checkpoint, "{} has no variant {}, only {}. Download it, or change --variant.",
         printable(path_), quote(variant), list_names(variants()));
  }
  FileSet set = set_of(variant, catalog);

  // An index may name files that look like another variant's.
  std::set<std::string> passed_over;
  for (const WeightsName& weights : weights_) {
    const bool loaded = set.index && std::ranges::binary_search(set.index->files, weights.name);
    if (weights.variant != variant && !weights.is_index && !loaded) passed_over.insert(weights.variant);
  }
  if (!passed_over.empty()) {
    const std::string others = list_names({passed_over.begin(), passed_over.end()});
    catalog.diagnostics.note(
        "variant-chosen",
        fmt::format("{}: using variant {} ({}) and skipping {}; --variant chooses", printable(path_),
                    quote(variant), printable(file_name_of(set.index ? set.index_path : set.paths[0])),
                    others));
    set.hint += fmt::format(" With --variant, the folder also offers {}.", others);
  }
  if (const auto unfinished = unfinished_downloads(); !unfinished.empty()) {
    catalog.diagnostics.warn("download-unfinished", fmt::format("{}: skipped unfinished downloads: {}",
                                                                printable(path_), list_names(unfinished)));
    set.hint += fmt::format(" A download is unfinished: {}.", list_names(unfinished));
  }
  return set;
}

void Folder::note_skipped(const FileSet& set, std::string_view why, Catalog& catalog,
                          std::string_view variant) const {
  const std::unordered_set<std::string_view> loaded(set.paths.begin(), set.paths.end());
  std::vector<std::string> skipped;
  for (const WeightsName& weights : weights_) {
    if (weights.is_index || (!variant.empty() && weights.variant != variant)) continue;
    if (!loaded.contains(path_in(path_, weights.name))) skipped.push_back(weights.name);
  }
  if (skipped.empty()) return;
  catalog.diagnostics.note("files-skipped",
                           fmt::format("{}: skipped {} {}: {}", printable(path_),
                                       format_count(skipped.size(), "file"), why, list_names(skipped)));
}

void Folder::fail_without_weights() const {
  std::vector<std::string> other_formats;
  std::vector<std::string> subfolders;
  for (const std::string& name : names_) {
    for (const std::string_view suffix :
         {".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack"}) {
      if (name.ends_with(suffix)) other_formats.push_back(name);
    }
    if (is_folder(path_in(path_, name))) subfolders.push_back(name);
  }
  std::string remedy = "Check the path, or download the model's weights.";
  if (const auto unfinished = unfinished_downloads(); !unfinished.empty()) {
    remedy =
        fmt::format("A download is unfinished ({}): let it end, or start it again.", list_names(unfinished));
  } else if (!other_formats.empty()) {
    remedy =
        fmt::format("It has weights in another format ({}): get the safetensors files, or convert these.",
                    list_names(other_formats));
  } else if (!subfolders.empty()) {
    remedy = fmt::format("If the model is in a folder below it ({}), give that one.", list_names(subfolders));
  }
  fail(Failure::checkpoint, "{} holds no .safetensors file. {}", printable(path_), remedy);
}

}  // namespace fst
