#include "save/model_files.hpp"

#include <algorithm>
#include <filesystem>

#include "save/saved_config.hpp"
#include "save/saved_set.hpp"
#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::uint64_t model_file_limit = 256 * MiB;

// A list of what to take, since a lone weights file may lie among any number of unrelated ones.
constexpr std::string_view copied_patterns =
    "config.json *_config.json params.json tokenizer*.json tokenizer*.model* special_tokens_map.json "
    "added_tokens.json vocab.json vocab.txt merges.txt spiece.model sentencepiece*.model *.spm *.tiktoken "
    "tiktoken.model tekken.json chat_template.* configuration_*.py modeling_*.py tokenization_*.py "
    "*processing_*.py license license.* notice notice.*";

// vLLM's default loader would accept fused tensors, pass over the experts among them, and serve noise. An
// index that names a missing file stops it. Beside saved ranks, every release of fst ignores an index.
constexpr std::string_view guard_index =
    R"({"weight_map": {"": "vllm-cannot-load-this-folder-use-fst-vllm-shard.safetensors"}})"
    "\n";

bool is_copied(std::string_view name) {
  const auto matches = [&](std::string_view pattern) { return glob_matches(std::string(pattern), name); };
  return !name.starts_with('.') && !name.ends_with(".safetensors") &&
         std::ranges::any_of(split(copied_patterns, ' '), matches);
}

std::string all_bytes_of(const File& file) {
  std::string bytes(file.identity().size, '\0');
  file.read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

}  // namespace

bool ModelFile::is_at(const std::string& path) const {
  std::error_code error;
  return std::filesystem::file_size(path, error) == contents.size() &&
         all_bytes_of(File::open(path, Failure::system)) == contents;
}

std::vector<ModelFile> read_model_files(const Catalog& catalog, const Layout& layout,
                                        const Options& options) {
  std::vector<ModelFile> files;
  for (const auto& entry : std::filesystem::directory_iterator(catalog.folder)) {
    const std::string name = lower(entry.path().filename().string());
    if (!is_copied(name) || entry.is_directory()) continue;
    if (is_outdated_by_conversion(name, layout)) continue;

    const File source = File::open(entry.path(), Failure::checkpoint);
    if (source.identity().size > model_file_limit) {
      fail(Failure::checkpoint, "{} is over the limit of {} for a config or tokenizer file. Move it away.",
           printable(source.path()), format_bytes(model_file_limit));
    }
    files.push_back({entry.path().filename(), source.path(), all_bytes_of(source)});
    if (name != "config.json") continue;
    if (auto text = converted_config(source.path(), layout, options))
      files.back().contents = std::move(*text);
  }
  if (has_vllm_layout(catalog, layout)) {
    files.push_back({.name = "model.safetensors.index.json", .contents = std::string(guard_index)});
  }
  std::ranges::sort(files, {}, &ModelFile::name);
  return files;
}

}  // namespace fst
