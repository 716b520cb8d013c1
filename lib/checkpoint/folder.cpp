#include "checkpoint/folder.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <unordered_set>
#include <utility>

#include "checkpoint/header.hpp"
#include "checkpoint/listing.hpp"
#include "checkpoint/paths.hpp"
#include "checkpoint/second_name.hpp"
#include "checkpoint/usual_names.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// More safetensors files than this are likely not one model.
constexpr std::size_t most_files_anticipated = 256;

/// What a library writes instead of this index and its shards when all the tensors fit into one file.
std::string single_file_for(std::string index) {
  for (const std::string_view word : {".json", ".index", ".safetensors"}) {
    if (const std::size_t at = lower(index).rfind(word); at != std::string::npos)
      index.erase(at, word.size());
  }
  return index + ".safetensors";
}

/// A tensor of the index that shows that the file is only a part of the model; nothing if it is all of it.
std::optional<std::string> lacking_tensor(const std::string& file, const FileSet& indexed,
                                          const FileTree& tree) {
  const Header header = read_header(file, true, tree.source());
  std::unordered_set<std::string_view> unlisted;
  for (const SourceTensor& tensor : header.tensors) unlisted.insert(tensor.name);
  const std::unordered_set<std::string_view> held = unlisted;
  std::optional<std::string> lacking;
  for (const IndexEntry& entry : indexed.index->entries) {
    unlisted.erase(entry.name);
    if (!lacking && !held.contains(entry.name)) lacking = entry.name;
  }
  // A shard has only listed tensors, and an add-on has none. With both it is the model in another form, as
  // after quantising.
  const bool is_another_form = !unlisted.empty() && unlisted.size() < held.size();
  const auto is_there = [&](const std::string& path) { return tree.is_present(path); };
  return is_another_form && std::ranges::none_of(indexed.paths, is_there) ? std::nullopt : lacking;
}

}  // namespace

FileSet indexed_set(const FileTree& tree, const std::string& index_path) {
  if (!tree.is_remote() && is_missing(index_path)) {
    fail(Failure::checkpoint, "{} is missing. Download it again.", describe_missing(index_path, index_path));
  }
  FileSet set{.index = read_index(tree, index_path), .index_path = index_path};
  const std::string folder = folder_of(index_path);
  for (const std::string& file : set.index->files) set.paths.push_back(path_in(folder, file));
  return set;
}

Folder::Folder(const FileTree& tree, std::string path, std::string_view wanted_variant)
    : tree_(tree), path_(std::move(path)), names_(names_in_folder(tree, path_, wanted_variant)) {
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
  if (has_variant(ranks_variant) && names_of(default_variant, false).empty()) {
    // A copied folder has two files for a save's two names. The one that other programs read matters more.
    if (has(adapter_file) && (has_saved_adapter(path_, tree_) || is_second_name(path_, adapter_file, tree_)))
      return std::string(adapter_variant);
    if (has(mistral_file) && is_second_name(path_, mistral_file, tree_)) return "consolidated";
    return std::string(ranks_variant);
  }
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

/// The single file, if the index beside it was left by an earlier save. transformers always takes that file,
/// and vLLM always follows the index.
std::optional<FileSet> Folder::set_despite_index(const std::string& variant, FileSet& indexed,
                                                 Catalog& catalog) const {
  const std::string name = single_file_for(file_name_of(indexed.index_path));
  const std::vector<std::string>& listed = indexed.index->files;
  if (!has(name) || listed == std::vector{name}) return std::nullopt;
  FileSet single{.paths = {path_in(path_, name)}};
  const std::string index = printable(indexed.index_path);

  // Ordinary weights come before saved ranks, and so before the index that was saved with those.
  const auto is_ordinary = [&](const std::string& file) { return !rank_part_in(file) && has(file); };
  const bool is_of_ranks = has_variant(ranks_variant) && std::ranges::none_of(listed, is_ordinary) &&
                           (rank_part_in(listed[0]) || indexed.index->entries[0].name.empty());
  const auto is_gone = [&](const std::string& path) { return tree_.is_missing(path); };
  if (!is_of_ranks && std::ranges::none_of(indexed.paths, is_gone)) {
    if (std::ranges::binary_search(listed, name)) return std::nullopt;
    catalog.diagnostics.warn(
        "index-or-file",
        fmt::format("{} is followed, as in vLLM, but transformers would load {} instead. Remove "
                    "whichever is stale.",
                    index, quote(name)));
    return std::nullopt;
  }
  if (const auto lacking = is_of_ranks ? std::nullopt : lacking_tensor(single.paths[0], indexed, tree_)) {
    indexed.hint =
        fmt::format(" {} can't stand in, since it lacks tensor {}. Name that file to load it alone.",
                    quote(name), quote(*lacking));
    return std::nullopt;
  }
  catalog.diagnostics.warn(
      "index-stale",
      fmt::format("{} was left by an earlier save, so {} is loaded, as in transformers. Remove "
                  "the index, since vLLM follows it.",
                  index, quote(name)));
  note_skipped(single, "beside " + quote(name), catalog, variant);
  return single;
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
  FileSet set = indexed_set(tree_, path_in(path_, indexes[0]));
  if (std::optional<FileSet> single = set_despite_index(variant, set, catalog)) return std::move(*single);
  note_skipped(set, "not in the index", catalog, variant);
  const auto is_indexed = [&](const std::string& name) {
    return std::ranges::binary_search(set.index->files, name);
  };
  if (set.hint.empty() && !files.empty() && std::ranges::none_of(files, is_indexed)) {
    set.hint =
        fmt::format(" The index may be stale: the folder holds {} instead, which load if named directly.",
                    list_names(files));
  }
  return set;
}

void Folder::anticipate_reads() const {
  std::vector<std::string> paths{path_in(path_, "config.json")};
  // A process may want only its own of the saved ranks.
  const bool wants_all = variants().size() == 1 && !has_variant(ranks_variant) && !has("model_index.json");
  for (const WeightsName& weights : weights_) {
    if (weights.is_index || wants_all) paths.push_back(path_in(path_, weights.name));
  }
  if (paths.size() <= most_files_anticipated) tree_.anticipate(paths);
}

FileSet Folder::choose(std::string variant, Catalog& catalog) const {
  if (!has_weights()) fail_without_weights();
  if (variant.empty()) variant = likely_variant();
  // Beside packed files, an index only stands for the name that other programs would look for.
  if (has(file_name_of(RankPart{}, true)) && has_variant(variant) && names_of(variant, false).empty())
    variant = ranks_variant;
  if (!has_variant(variant)) {
    fail(Failure::checkpoint, "{} has no variant {}, only {}. Download it, or change --variant.",
         printable(path_), quote(variant), list_names(variants()));
  }
  FileSet set = set_of(variant, catalog);

  // An index may name files that look like another variant's.
  std::set<std::string> passed_over;
  for (const WeightsName& weights : weights_) {
    const bool loaded = set.index && std::ranges::binary_search(set.index->files, weights.name);
    if (weights.variant == variant || weights.is_index || loaded) continue;
    std::error_code missing;
    const bool is_first_name =
        weights.variant == ranks_variant &&
        std::filesystem::equivalent(path_in(path_, weights.name), set.paths[0], missing);
    if (!is_first_name) passed_over.insert(weights.variant);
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
  if (!tree_.list(path_)) {
    try {
      static_cast<void>(tree_.source().open(path_in(path_, model_file)));
    } catch (const Error& refusal) {
      fail(
          refusal.failure(),
          "{} can't be listed, and has no weights under the usual names. Give the URL of its index or of its "
          "files, if they have others. The first try was {}",
          printable(path_), refusal.what());
    }
  }
  std::vector<std::string> other_formats;
  std::vector<std::string> subfolders;
  for (const std::string& name : names_) {
    for (const std::string_view suffix :
         {".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack"}) {
      if (name.ends_with(suffix)) other_formats.push_back(name);
    }
    if (tree_.is_folder(path_in(path_, name))) subfolders.push_back(name);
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
