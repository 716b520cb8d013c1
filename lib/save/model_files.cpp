#include "save/model_files.hpp"

#include <algorithm>
#include <array>
#include <filesystem>

#include "save/saved_set.hpp"
#include "sys/fail.hpp"
#include "sys/json_writer.hpp"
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

void erase_member(Json& object, std::string_view key) {
  std::erase_if(object.items, [&](const Json& member) { return lower(member.key) == key; });
}

void set_member(Json& object, std::string_view key, Json value) {
  erase_member(object, key);
  value.key = key;
  object.items.push_back(std::move(value));
}

Json json_string(std::string_view text) { return {.type = Json::Type::string, .text = std::string(text)}; }

/// Calls `edit` on the config and on those nested in it, such as text_config.
template <class Edit>
void edit_configs(Json& config, const Edit& edit) {  // NOLINT(misc-no-recursion): bounded by json_depth_limit
  edit(config);
  for (Json& member : config.items) {
    const std::string key = lower(member.key);
    if (member.is(Json::Type::object) && key.ends_with("_config") && key != "quantization_config") {
      edit_configs(member, edit);
    }
  }
}

void record_dtype(Json& config, DType type) {
  const Json name = json_string(type == DType::f32 ? "float32" : type == DType::f16 ? "float16" : "bfloat16");
  if (config.find("dtype") == nullptr && config.find("torch_dtype") == nullptr) {
    set_member(config, "torch_dtype", name);
  }
  edit_configs(config, [&](Json& object) {
    for (Json& member : object.items) {
      const std::string key = lower(member.key);
      if (member.is(Json::Type::string) && (key == "dtype" || key == "torch_dtype")) member.text = name.text;
    }
  });
}

void record_fnuz(Json& config) {
  for (Json& member : config.items) {
    if (member.is(Json::Type::object) && lower(member.key) == "quantization_config") {
      set_member(member, "fmt", json_string("e4m3fnuz"));
    }
  }
}

/// In the format of compressed-tensors. Activations are scaled at run time, which needs nothing stored.
Json quantization_config(const Layout& layout, const Options& options) {
  const bool integer = options.quantize == DType::i8;
  JsonWriter json(0);
  const auto scheme = [&](std::string_view key, std::string_view strategy, bool dynamic) {
    json.key(key).begin_object().field("num_bits", 8).field("type", integer ? "int" : "float");
    json.field("strategy", strategy).field("symmetric", true).field("dynamic", dynamic).end();
  };
  json.begin_object()
      .field("quant_method", "compressed-tensors")
      .field("format", integer ? "int-quantized" : "float-quantized")
      .field("quantization_status", "compressed");
  json.key("config_groups").begin_object().key("group_0").begin_object();
  json.field("targets", std::array{"Linear"});
  scheme("weights", name_of(options.scale), false);
  scheme("input_activations", "token", true);
  json.end().end().field("ignore", layout.unquantized_layers);
  return parse_json(json.finish(), "the quantization_config", Failure::system);
}

/// What the layout does that a config tells of.
struct ConfigChanges {
  bool dequantized;
  bool quantized;
  bool fnuz;
  std::optional<DType> dtype;

  ConfigChanges(const Layout& layout, const Options& options)
      : dequantized(layout.conversions.contains(Conversion::dequantize)),
        quantized(layout.conversions.contains(Conversion::quantize)),
        fnuz(layout.conversions.contains(Conversion::to_fnuz) ||
             (quantized && options.quantize == DType::f8_e4m3fnuz)),
        dtype(dequantized ? options.dtype.value_or(DType::bf16) : options.dtype) {}

  [[nodiscard]] bool any() const { return quantized || fnuz || dtype; }
};

}  // namespace

bool ModelFile::is_at(const std::string& path) const {
  std::error_code error;
  return std::filesystem::file_size(path, error) == contents.size() &&
         all_bytes_of(File::open(path, Failure::system)) == contents;
}

std::vector<ModelFile> read_model_files(const Catalog& catalog, const Layout& layout,
                                        const Options& options) {
  const ConfigChanges changes(layout, options);
  const bool requantized = changes.dequantized || changes.quantized;
  std::vector<ModelFile> files;
  for (const auto& entry : std::filesystem::directory_iterator(catalog.folder)) {
    const std::string name = lower(entry.path().filename().string());
    if (!is_copied(name) || entry.is_directory()) continue;
    if (requantized && glob_matches("*quant*_config.json", name)) continue;

    const File source = File::open(entry.path(), Failure::checkpoint);
    if (source.identity().size > model_file_limit) {
      fail(Failure::checkpoint, "{} is over the limit of {} for a config or tokenizer file. Move it away.",
           printable(source.path()), format_bytes(model_file_limit));
    }
    files.push_back({entry.path().filename(), source.path(), all_bytes_of(source)});
    if (name != "config.json" || !changes.any()) continue;

    Json config = read_json_file(source.path(), model_file_limit, Failure::checkpoint);
    if (requantized) {
      edit_configs(config, [](Json& object) {
        erase_member(object, "quantization_config");
        erase_member(object, "compression_config");
      });
    }
    if (changes.dtype) record_dtype(config, *changes.dtype);
    if (changes.quantized) {
      set_member(config, "quantization_config", quantization_config(layout, options));
    }
    if (changes.fnuz) edit_configs(config, record_fnuz);
    files.back().contents = JsonWriter(json_depth_limit).value(config).finish();
  }
  if (has_vllm_layout(catalog, layout)) {
    files.push_back({.name = "model.safetensors.index.json", .contents = std::string(guard_index)});
  }
  std::ranges::sort(files, {}, &ModelFile::name);
  return files;
}

}  // namespace fst
