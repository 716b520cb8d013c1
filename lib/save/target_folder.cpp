#include "save/target_folder.hpp"

#include <unistd.h>

#include <algorithm>
#include <set>

#include "checkpoint/folder.hpp"
#include "checkpoint/paths.hpp"
#include "checkpoint/second_name.hpp"
#include "remote/download.hpp"
#include "save/embedding_modules.hpp"
#include "save/file_mark.hpp"
#include "save/saved_config.hpp"
#include "save/source_files.hpp"
#include "save/staging.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

namespace fs = std::filesystem;

namespace {

/// The user decides on --force by this list.
constexpr std::size_t most_obsolete_shown = 40;

bool same_file(const fs::path& a, const fs::path& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing);
}

std::optional<std::pair<std::uint64_t, std::uint64_t>> inode_of(const fs::path& path) {
  const std::optional<FileIdentity> file = identity_at(path);
  if (!file) return std::nullopt;
  return std::pair(file->device, file->inode);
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
  if (catalog.download && same_file(catalog.download->folder(), path_))
    fail_over_input(catalog.download->folder());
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

/// Whether the folder's own file stays, although the source has another of that name.
bool TargetFolder::gives_way(const ModelFile& file) const {
  if (!file.is_optional) return false;
  // The processes of several ranks see the source at different times, and a log in it grows meanwhile.
  if (!layout_.has_all_ranks() && !options_.force) return true;
  return is_for_people(file_name_of(file.name)) && !is_marked_as_saved(path_, file.name);
}

/// A pipeline's components are loaded in preference to the ranks beside them.
void TargetFolder::refuse_pipeline(std::span<const std::string> names) const {
  for (const std::string& component : names) {
    if (!is_real_folder(path_ / component) || ::access((path_ / component).c_str(), R_OK) != 0 ||
        !Folder(*local_tree(), path_ / component, "").has_weights()) {
      continue;
    }
    fail(Failure::usage,
         "{} holds a pipeline, whose components, such as {}, would be loaded in place of the saved ranks. "
         "Choose another folder.",
         printable(options_.save), quote(component));
  }
}

/// Weights that come with no config may be meant for the one that is there, and the process of one rank may
/// lack files that another has just saved.
bool TargetFolder::replaces_all() const {
  return options_.force && layout_.has_all_ranks() &&
         (writes("config.json") || writes("params.json") || writes("adapter_config.json"));
}

/// Whether a file that this save doesn't write is an earlier save's, or would make a library misread it.
bool TargetFolder::is_stale(const std::string& name, bool holds_a_save) const {
  if (name == model_index || name == diffusers_index || name == partial_index || name == packed_stopper)
    return true;
  const bool is_ours = is_marked_as_saved(path_, name);
  if (name == index_in_place_of(adapter_file) || name == index_in_place_of(mistral_file))
    return is_ours || holds_a_save;
  if (is_ours && (replaces_all() || name == "modules.json")) return true;
  // No engine reads a recipe or a log, which may be the user's only copy.
  if (describes_quantization(name)) return is_ours || name.ends_with(".json");
  if (!holds_a_save) return false;
  // An adapter that has been put beside a model is not the save's to remove.
  if (name == "adapter_config.json")
    return !is_present(path_ / adapter_file) || is_second_name(path_, adapter_file);
  if (name == "config.json") return convention_.source == Convention::Source::adapter;
  return name == "model_index.json";
}

void TargetFolder::add_stale_files_in(const std::string& subfolder, bool is_module,
                                      std::vector<std::string>& obsolete) const {
  std::set<std::string> stale;
  if (replaces_all() || is_module) {
    for (std::string& name : marked_files_in(path_, subfolder)) stale.insert(std::move(name));
  }
  // Whoever wrote it, it would be preferred to the module's new weights.
  const std::string preferred = path_in(subfolder, model_file);
  if (writes(path_in(subfolder, "pytorch_model.bin")) && is_present(path_ / preferred))
    stale.insert(preferred);
  std::ranges::copy_if(stale, std::back_inserter(obsolete),
                       [&](const std::string& name) { return !writes(name); });
}

bool TargetFolder::holds_input(const Catalog& catalog) const {
  const std::string within = (path_ / "").string();
  return std::ranges::any_of(catalog.files, [&](const SourceFile& file) {
    return fs::weakly_canonical(fs::absolute(file.path)).string().starts_with(within);
  });
}

TargetFolder::Changes TargetFolder::changes() const {
  Changes changes;
  if (!fs::exists(path_)) return changes;
  std::vector<std::string>& obsolete = changes.obsolete;
  const std::vector<std::string> names = list_folder(path_);
  const bool holds_a_save =
      std::ranges::any_of(names, [](const std::string& name) { return rank_part_in(name).has_value(); });
  if (std::ranges::binary_search(names, "model_index.json")) refuse_pipeline(names);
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
      if (is_read_with_model(name) || describes_quantization(name)) changes.leftovers.push_back(name);
    }
  }
  const std::set<std::string> modules = read_embedding_modules(*local_tree(), path_).folders;
  for (const std::string& name : names) {
    if (is_real_folder(path_ / name)) add_stale_files_in(name, modules.contains(name), obsolete);
  }
  for (const ModelFile& file : model_files_) {
    if (file.is_at(path_ / file.name)) continue;
    refuse_blocked_path(file.name);
    // Another rank's process may have written it since the first look.
    if (is_present(path_ / file.name) && !file.is_at(path_ / file.name))
      (gives_way(file) ? changes.not_replaced : obsolete).push_back(file.name);
  }

  for (const std::string& name : obsolete) {
    refuse_input_file(path_ / name);
    if (!is_real_folder(path_ / name)) continue;
    fail(Failure::usage, "{} is a folder, where a file is to be saved. Move it, or choose another folder.",
         printable((path_ / name).string()));
  }
  if (!obsolete.empty() && !options_.force) {
    // Shards are many and expected, so they come last.
    std::ranges::sort(obsolete, {}, [](const std::string& name) {
      return std::pair<bool, std::string_view>(rank_part_in(name).has_value(), name);
    });
    fail(Failure::usage,
         "{} already holds {}.{} Add --force to replace that output, or choose another folder.",
         printable(options_.save), printable(join(obsolete, ", ", most_obsolete_shown)),
         holds_other_ranks ? " Its other ranks come from another checkpoint, or other options." : "");
  }
  return changes;
}

}  // namespace fst
