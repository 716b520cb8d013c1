#include "save/convention.hpp"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "checkpoint/header.hpp"
#include "checkpoint/index.hpp"
#include "checkpoint/paths.hpp"
#include "checkpoint/second_name.hpp"
#include "save/embedding_modules.hpp"
#include "save/saved_set.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

bool source_has(const Catalog& catalog, std::string_view name) {
  return catalog.tree->is_present(path_in(catalog.folder, name));
}

std::string first_file_name(const Catalog& catalog) {
  return catalog.files.empty() ? "" : file_name_of(catalog.files[0].path);
}

/// The files of an earlier save have lost the names that tell, so other signs stand in for them.
Convention::Source source_of(const Catalog& catalog) {
  if (catalog.adapter) return Convention::Source::adapter;
  const std::string first = first_file_name(catalog);
  const auto is_mistrals = [](const SourceTensor& tensor) { return tensor.name == "tok_embeddings.weight"; };
  if (first.starts_with("consolidated") || (catalog.save_metadata && source_has(catalog, "params.json") &&
                                            std::ranges::any_of(catalog.tensors, is_mistrals))) {
    return Convention::Source::mistral;
  }
  if (first.empty() || !source_has(catalog, "model_index.json")) return Convention::Source::model;
  const bool in_component = catalog.files[0].path != path_in(catalog.folder, first);
  return (in_component && !was_named_by_files(catalog)) || catalog.save_metadata
             ? Convention::Source::pipeline
             : Convention::Source::model;
}

std::string_view entry_of(const Catalog& catalog, Convention::Source source) {
  if (source == Convention::Source::adapter) return adapter_file;
  if (source == Convention::Source::mistral) return mistral_file;
  if (first_file_name(catalog).starts_with("diffusion_pytorch_model") ||
      (catalog.save_metadata && source_has(catalog, diffusers_index))) {
    return diffusers_index;
  }
  return read_embedding_modules(*catalog.tree, catalog.folder).root_needs_model_file ? model_file
                                                                                     : model_index;
}

/// A tensor that the options leave out. One that they don't choose may still be needed, as a scale is.
const SourceTensor* first_dropped(const Catalog& catalog, const Layout& layout, const Options& options) {
  const Selection selection(options);
  if (selection.chooses_everything()) return nullptr;
  std::vector<bool> used(catalog.tensors.size());
  for (const CopyRect& rect : layout.rects) {
    used[rect.source] = true;
    if (rect.conversion == Conversion::dequantize) used[rect.scale_source] = true;
  }
  for (std::size_t i = 0; i < used.size(); ++i) {
    if (!used[i] && !selection.chooses(catalog.tensors[i].name)) return &catalog.tensors[i];
  }
  return nullptr;
}

/// Whether any of the saves that led to the source had one of these settings.
bool was_saved_with(const Catalog& catalog, std::initializer_list<std::string_view> settings) {
  if (!catalog.save_metadata) return false;
  return std::ranges::any_of(split(catalog.save_metadata->settings, ' '), [&](std::string_view word) {
    return std::ranges::any_of(settings, [&](std::string_view setting) { return word.starts_with(setting); });
  });
}

/// Whether the catalog has fewer than half of the tensors that `others` name.
template <class Entries>
bool lacks_most_of(const Entries& others, const Catalog& catalog) {
  std::unordered_set<std::string_view> names;
  for (const SourceTensor& tensor : catalog.tensors) names.insert(tensor.name);
  const auto is_held = [&](const auto& other) { return names.contains(other.name); };
  return 2 * std::ranges::count_if(others, is_held) < std::ssize(others);
}

/// Whether files that were named are only some of their model's, or an add-on, such as a value head.
bool lacks_files(const Catalog& catalog) {
  const std::size_t count = catalog.files.size();
  if (const auto& saved = catalog.save_metadata) return count < std::max(saved->tp, saved->parts);
  if (!was_named_by_files(catalog)) return false;
  const std::string first = first_file_name(catalog);
  if (const auto shard = shard_number_in(first); shard && count < shard->total) return true;
  const bool takes_folders_config =
      source_has(catalog, "config.json") && source_of(catalog) == Convention::Source::model;
  try {
    if (source_has(catalog, model_index)) {
      const Index index = read_index(*catalog.tree, path_in(catalog.folder, model_index));
      if (std::ranges::binary_search(index.files, first)) return count < index.files.size();
      if (first != model_file) return takes_folders_config && lacks_most_of(index.entries, catalog);
    }
    return takes_folders_config && first != model_file && source_has(catalog, model_file) &&
           lacks_most_of(read_header(path_in(catalog.folder, model_file), true, *catalog.source).tensors,
                         catalog);
  } catch (const Error& error) {
    if (error.failure() != Failure::checkpoint) throw;
    return false;  // naming the files is the way round a broken neighbour
  }
}

/// Why the save lacks a part of the model; empty if it doesn't.
std::string what_is_lacking(const Catalog& catalog, const Layout& layout, const Options& options) {
  if (const SourceTensor* dropped = first_dropped(catalog, layout, options))
    return fmt::format("the options leave out tensors, such as {}", quote(dropped->name));
  if (lacks_files(catalog)) return "only some of the model's files were given";
  if (catalog.save_metadata &&
      (source_has(catalog, partial_index) || was_saved_with(catalog, {"include=", "exclude=", "names="}))) {
    return "the source was itself saved from a choice of tensors";
  }
  return "";
}

bool changes_quantization(const Layout& layout) {
  return std::ranges::any_of(std::set{Conversion::quantize, Conversion::dequantize, Conversion::to_fnuz},
                             [&](Conversion conversion) { return layout.conversions.contains(conversion); });
}

}  // namespace

bool was_named_by_files(const Catalog& catalog) {
  return !catalog.files.empty() && catalog.label.starts_with(catalog.files[0].path);
}

Convention convention_of(const Catalog& catalog, const Layout& layout, const Options& options) {
  Convention convention{.source = source_of(catalog), .packed = options.pack};
  convention.entry = entry_of(catalog, convention.source);
  const bool requantized =
      changes_quantization(layout) || was_saved_with(catalog, {"quantize=", "dequantize=", "fp8="});
  if (layout.tp > 1 || has_vllm_layout(catalog, layout)) {
    convention.contents = Convention::Contents::ranks;
  } else if (convention.source == Convention::Source::pipeline) {
    convention.contents = Convention::Contents::unreadable;
    convention.reason =
        "a pipeline's components become one set of tensors. For diffusers, save each component's folder";
  } else if (requantized && convention.needs_one_file()) {
    convention.contents = Convention::Contents::unreadable;
    convention.reason = fmt::format(
        "the programs that read {} would not learn that its quantisation has changed", convention.entry);
  } else if (layout.conversions.contains(Conversion::quantize) && convention.entry == diffusers_index) {
    convention.contents = Convention::Contents::unreadable;
    convention.reason = "--quantize writes the format of transformers and vLLM, and not one of diffusers'";
  } else if (convention.reason = what_is_lacking(catalog, layout, options); !convention.reason.empty()) {
    convention.contents = Convention::Contents::partial;
  }
  return convention;
}

void warn_unless_it_opens(const Convention& convention, Diagnostics& diagnostics) {
  if (convention.packed) {
    if (convention.contents == Convention::Contents::partial)
      diagnostics.warn("saved-partial", fmt::format("The save is not a whole model: {}.", convention.reason));
  } else if (convention.contents == Convention::Contents::unreadable) {
    diagnostics.warn("saved-for-fst-only",
                     fmt::format("Only fst will open the saved folder: {}.", convention.reason));
  } else if (convention.contents == Convention::Contents::partial) {
    diagnostics.warn(
        "saved-partial",
        fmt::format(
            "The save is not a whole model: {}. Other programs would make up what is missing, so only "
            "fst will open it. If they can do without the rest, copy {} to {} in the saved folder.",
            convention.reason,
            convention.needs_one_file() ? file_name_of(RankPart{}) : std::string(partial_index),
            convention.entry));
  }
}

}  // namespace fst
