#include "save/target_folder.hpp"

#include <sys/stat.h>

#include <algorithm>

#include "checkpoint/paths.hpp"
#include "checkpoint/second_name.hpp"
#include "save/embedding_modules.hpp"
#include "save/saved_config.hpp"
#include "save/source_files.hpp"
#include "save/staging.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

namespace fs = std::filesystem;

namespace {

bool same_file(const fs::path& a, const fs::path& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing);
}

std::optional<std::pair<std::uint64_t, std::uint64_t>> inode_of(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return std::nullopt;
  return std::pair(status.st_dev, status.st_ino);
}

bool is_real_folder(const fs::path& path) { return fs::is_directory(fs::symlink_status(path)); }

fs::path resolve_target(const std::string& folder) {
  fs::path target = fs::weakly_canonical(fs::absolute(folder));
  if (!target.has_filename()) target = target.parent_path();
  if (fs::exists(fs::symlink_status(target)) && !fs::is_directory(target)) {
    fail(Failure::usage, "{} is not a folder. Give --save a folder, or a new name.", printable(folder));
  }
  return target;
}

}  // namespace

TargetFolder::TargetFolder(const Catalog& catalog, const Layout& layout, const Options& options,
                           const Convention& convention, const SavedSet& set,
                           std::span<const ModelFile> model_files)
    : layout_(layout),
      options_(options),
      convention_(convention),
      set_(set),
      model_files_(model_files),
      path_(resolve_target(options.save)) {
  for (const SourceFile& file : catalog.files) {
    if (same_file(fs::absolute(file.path).parent_path(), path_) || Staging::holds(file.path))
      fail_over_input(file.path);
    inputs_.emplace(std::pair(file.identity.device, file.identity.inode), file.path);
  }
  if (same_file(catalog.folder, path_)) fail_over_input(catalog.folder);
  for (const ModelFile& file : model_files) {
    if (const auto inode = inode_of(file.source)) inputs_.emplace(*inode, file.source);
  }
}

void TargetFolder::fail_over_input(const fs::path& input) const {
  fail(Failure::usage,
       "saving to {} would write over the input ({}), which not even --force allows. Choose another folder.",
       printable(options_.save), printable(input.string()));
}

void TargetFolder::refuse_input_file(const fs::path& path) const {
  const auto inode = inode_of(path);
  if (inode && inputs_.contains(*inode)) fail_over_input(inputs_.at(*inode));
}

/// A folder's ordinary weights are loaded in preference to its ranks, and go with its config.
void TargetFolder::refuse_other_weights(const std::string& name) const {
  if (stage_part_in(name)) {
    fail(
        Failure::usage,
        "{} holds {}, of a pipeline that vLLM saved, and would not load with ranks beside it. Choose another "
        "folder.",
        printable(options_.save), quote(name));
  }
  const std::optional<WeightsName> weights = classify_name(name);
  if (!weights || weights->is_index) return;
  const bool is_preferred =
      weights->variant == default_variant ||
      (weights->variant == "consolidated" && convention_.contents != Convention::Contents::ranks) ||
      (name == adapter_file && convention_.source == Convention::Source::adapter);
  if (!is_preferred) return;
  refuse_input_file(path_ / name);
  fail(Failure::usage,
       "{} holds {}, which would be loaded in place of the saved ranks. Move it away, or choose another "
       "folder.",
       printable(options_.save), quote(name));
}

/// Writing through a link would change another folder.
void TargetFolder::refuse_blocked_path(const std::string& name) const {
  for (fs::path folder = fs::path(name).parent_path(); !folder.empty(); folder = folder.parent_path()) {
    if (!is_present(path_ / folder) || is_real_folder(path_ / folder)) continue;
    fail(Failure::usage,
         "{} is a file or a link, where a folder is to be saved. Move it, or choose another folder.",
         printable((path_ / folder).string()));
  }
}

bool TargetFolder::writes(const std::string& name) const {
  return std::ranges::binary_search(model_files_, name, {}, &ModelFile::name);
}

bool TargetFolder::is_of_another_process(RankPart place) const {
  return place.rank < layout_.tp && !std::ranges::binary_search(layout_.ranks, place.rank);
}

bool TargetFolder::is_of_another_save(const std::string& name) const {
  const std::optional<SaveMetadata> saved = peek_save_metadata(path_ / name).value_or(std::nullopt);
  return !saved || !set_.includes(*saved);
}

/// Whether a file that this save doesn't write would make a library misread its weights.
bool TargetFolder::is_stale(const std::string& name, bool holds_a_save) const {
  if (name == model_index || name == diffusers_index || name == partial_index) return true;
  if (describes_quantization(name)) return true;
  if (!holds_a_save) return false;
  // An adapter that has been put beside a model is not the save's to remove.
  if (name == "adapter_config.json")
    return !is_present(path_ / adapter_file) || is_second_name(path_, adapter_file);
  if (name == "config.json") return convention_.source == Convention::Source::adapter;
  return name == "modules.json" || name == "model_index.json";
}

/// An earlier save's 2_Dense/model.safetensors would be preferred to this one's 2_Dense/pytorch_model.bin.
void TargetFolder::add_stale_modules(std::vector<std::string>& obsolete) const {
  for (const std::string& folder : read_embedding_modules(path_).folders) {
    if (!is_real_folder(path_ / folder)) continue;
    std::error_code gone;  // another rank's process may be removing the same
    for (fs::recursive_directory_iterator entry(path_ / folder, gone), end; !gone && entry != end;
         entry.increment(gone)) {
      std::string name = entry->path().lexically_relative(path_);
      if (!is_real_folder(entry->path()) && !writes(name)) obsolete.push_back(std::move(name));
    }
  }
}

TargetFolder::Changes TargetFolder::changes() const {
  Changes changes;
  if (!fs::exists(path_)) return changes;
  std::vector<std::string>& obsolete = changes.obsolete;
  const std::vector<std::string> names = list_folder(path_);
  const bool holds_a_save =
      std::ranges::any_of(names, [](const std::string& name) { return rank_part_in(name).has_value(); });
  bool holds_other_ranks = false;
  for (const std::string& name : names) {
    if (writes(name)) continue;
    if (const std::optional<RankPart> place = rank_part_in(name)) {
      if (is_of_another_process(*place)) {
        // With --force, that process may yet replace what is there.
        if (options_.force || place->part != 0 || !is_of_another_save(name)) continue;
        holds_other_ranks = true;
      }
      obsolete.push_back(name);
    } else if (is_second_name(path_, name) || is_stale(name, holds_a_save)) {
      obsolete.push_back(name);
    } else if (is_present(path_ / name)) {  // or another rank's process has just removed it
      refuse_other_weights(name);
      if (is_read_with_model(name)) changes.leftovers.push_back(name);
    }
  }
  if (holds_a_save) add_stale_modules(obsolete);
  for (const ModelFile& file : model_files_) {
    if (file.is_at(path_ / file.name)) continue;
    refuse_blocked_path(file.name);
    // Another rank's process may have written it since the first look.
    if (is_present(path_ / file.name) && !file.is_at(path_ / file.name)) obsolete.push_back(file.name);
  }

  for (const std::string& name : obsolete) {
    refuse_input_file(path_ / name);
    if (!is_real_folder(path_ / name)) continue;
    fail(Failure::usage, "{} is a folder, where a file is to be saved. Move it, or choose another folder.",
         printable((path_ / name).string()));
  }
  if (!obsolete.empty() && !options_.force) {
    std::ranges::sort(obsolete);
    fail(Failure::usage,
         "{} already holds {}.{} Add --force to replace that output, or choose another folder.",
         printable(options_.save), printable(join(obsolete, ", ", 3)),
         holds_other_ranks ? " Its other ranks come from another checkpoint, or other options." : "");
  }
  return changes;
}

}  // namespace fst
