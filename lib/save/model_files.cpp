#include "save/model_files.hpp"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "checkpoint/paths.hpp"
#include "checkpoint/second_name.hpp"
#include "save/saved_config.hpp"
#include "save/source_files.hpp"
#include "sys/fail.hpp"
#include "sys/json_writer.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::uint64_t edited_config_limit = 16 * MiB;
constexpr std::size_t most_left_out_shown = 200;
constexpr std::string_view only_fst_file = "only-fst-can-load-this-folder.safetensors";

/// Gives the contents a piece at a time, and stops if `take` returns false.
template <class Take>
bool for_each_piece(const ModelFile& file, const Take& take) {
  if (file.text) return take(0, std::as_bytes(std::span(*file.text)));
  const std::unique_ptr<FileHandle> source = file.tree->source().open(file.source);
  const std::uint64_t size = source->identity().size;
  std::vector<std::byte> piece;
  for (std::uint64_t offset = 0; offset < size; offset += piece.size()) {
    piece.resize(std::min(size - offset, 4 * MiB));
    source->read(offset, piece);
    if (!take(offset, piece)) return false;
  }
  return true;
}

/// As cp does it, so that a private file stays private and a script runs. The owner can always replace it.
void copy_permissions(const std::string& source, const std::string& copy) {
  namespace fs = std::filesystem;
  const auto made = static_cast<unsigned>(fs::status(copy).permissions());
  const auto allowed = static_cast<fs::perms>(made | ((made & 0444U) >> 2U));
  const fs::perms wanted = fs::status(source).permissions() | fs::perms::owner_read | fs::perms::owner_write;
  std::error_code has_no_modes;
  fs::permissions(copy, wanted & allowed, has_no_modes);
}

/// With no index, vLLM's default loader reads every safetensors file, and passes over what is missing or
/// fused. An index that names a missing file stops it. Beside saved ranks, every release of fst ignores one.
std::string guard_index(std::string_view missing_file) {
  JsonWriter json(0);
  json.begin_object().key("metadata").begin_object().end();
  return json.key("weight_map").begin_object().field("", missing_file).finish();
}

/// Packed tensors are said to be in a missing file, which stops every other loader. They are listed all the
/// same, since engines look here to learn which layers a model has.
std::string true_index(const Layout& layout, const SavedSet& set) {
  std::uint64_t total_size = 0;
  for (const SavedFile& file : set.saved_files()) total_size += file.data_bytes;
  JsonWriter json(2);
  json.begin_object().key("metadata").begin_object().field("total_size", total_size).end();
  json.key("weight_map").begin_object();
  for (const SavedFile& file : set.saved_files()) {
    const std::string file_name = file.packed ? "packed-so-" + std::string(only_fst_file) : file.file_name();
    for (const std::uint32_t output : file.outputs) json.field(layout.outputs[output].name, file_name);
  }
  return json.finish();
}

void add_indexes(const Layout& layout, const Convention& convention, const SavedSet& set,
                 std::vector<ModelFile>& files) {
  using Contents = Convention::Contents;
  const auto add = [&](std::string_view name, std::string text) {
    files.push_back({.name = std::string(name), .text = std::move(text)});
  };
  if (convention.contents == Contents::ranks) {
    add(model_index, guard_index("vllm-cannot-load-this-folder-use-fst-vllm-shard.safetensors"));
  } else if (convention.contents != Contents::whole) {
    add(model_index, guard_index(only_fst_file));
  }
  if (convention.packed && convention.contents == Contents::whole && convention.entry != model_index)
    add(model_index, true_index(layout, set));
  if (convention.needs_one_file()) return;
  if (convention.contents == Contents::whole) add(convention.entry, true_index(layout, set));
  if (convention.contents == Contents::partial) add(partial_index, true_index(layout, set));
}

/// What stands in for the names that a plain save would have, and tells a later save to restore them.
void add_packed_guards(const Convention& convention, std::vector<ModelFile>& files) {
  const auto add_unless_there = [&](std::string name, std::string text) {
    if (std::ranges::count(files, name, &ModelFile::name) == 0)
      files.push_back({.name = std::move(name), .text = std::move(text)});
  };
  if (convention.entry == adapter_file || convention.entry == mistral_file)
    add_unless_there(index_in_place_of(convention.entry), guard_index(only_fst_file));
  if (convention.entry == diffusers_index)
    add_unless_there(std::string(diffusers_index), guard_index(only_fst_file));
  // With no safetensors file to find, vLLM and SGLang pass over the index, and take any of these for the
  // model.
  const auto is_pickle = [](const ModelFile& file) {
    return file.name.find('/') == std::string::npos &&
           (file.name.ends_with(".bin") || file.name.ends_with(".pt"));
  };
  if (std::ranges::any_of(files, is_pickle)) {
    add_unless_there(
        std::string(packed_stopper),
        "This model's weights are packed, and only fst can load them. This file keeps other programs from\n"
        "taking a .bin or .pt file for them.\n");
  }
}

/// `transformers_weights` names the source's files, and transformers would look for no others.
void forget_weights_name(ModelFile& config) {
  constexpr std::string_view key = "transformers_weights";
  if (config.bytes() > edited_config_limit) return;
  try {
    const std::string text =
        config.text ? *config.text : config.tree->read_text(config.source, edited_config_limit);
    if (lower(text).find(key) == std::string::npos) return;
    Json json = parse_json(text, config.source, Failure::checkpoint);
    if (std::erase_if(json.items, [&](const Json& member) { return lower(member.key) == key; }) > 0)
      config.text = JsonWriter(json_depth_limit).value(json).finish();
  } catch (const Error& error) {
    if (error.failure() != Failure::checkpoint) throw;  // a broken config is copied as it is
  }
}

}  // namespace

std::uint64_t ModelFile::bytes() const { return text ? text->size() : tree->size_of(source).value_or(0); }

bool ModelFile::is_at(const std::string& path) const {
  if (std::error_code error; std::filesystem::file_size(path, error) != bytes()) return false;
  const File there = File::open(path, Failure::system);
  std::vector<std::byte> found;
  return for_each_piece(*this, [&](std::uint64_t offset, std::span<const std::byte> piece) {
    found.resize(piece.size());
    there.read(offset, found);
    return piece.empty() || std::memcmp(found.data(), piece.data(), piece.size()) == 0;
  });
}

void ModelFile::write_to(const File& file) const {
  for_each_piece(*this, [&](std::uint64_t offset, std::span<const std::byte> piece) {
    file.write(offset, piece);
    return true;
  });
  if (is_optional && !tree->is_remote()) copy_permissions(source, file.path());
}

ModelFiles choose_model_files(const Catalog& catalog, const Layout& layout, const Options& options,
                              const Convention& convention, const SavedSet& set, Diagnostics& diagnostics) {
  auto [copied, left_out, empty_folders] = survey_source(catalog, convention, options.save);
  std::vector<ModelFile> files;
  for (auto& [name, is_needed] : copied) {
    // A subfolder's files describe its own weights, which are copied as they are.
    if (name.find('/') == std::string::npos && is_outdated_by_conversion(name, layout)) {
      left_out.push_back(std::move(name));
      continue;
    }
    ModelFile& file = files.emplace_back(name, path_in(catalog.folder, name));
    file.is_optional = !is_needed;
    file.tree = catalog.tree.get();
    if (lower(name) != "config.json") continue;
    file.text = converted_config(*file.tree, file.source, layout, options);
    forget_weights_name(file);
  }
  add_indexes(layout, convention, set, files);
  if (convention.packed) add_packed_guards(convention, files);
  std::ranges::sort(files, {}, &ModelFile::name);

  if (!left_out.empty()) {
    for (std::string& name : left_out) name = quote(name);
    diagnostics.note("files-left-out",
                     fmt::format("These files of {} were not saved: {}.", printable(catalog.folder),
                                 join(left_out, ", ", most_left_out_shown)));
  }
  return {std::move(files), std::move(empty_folders)};
}

}  // namespace fst
