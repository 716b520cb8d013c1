#include "save/saved_config.hpp"

#include <algorithm>
#include <array>

#include "sys/json_writer.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::uint64_t saved_config_limit = 256 * MiB;

// What ModelOpt, AutoGPTQ, AutoAWQ, llm-compressor, Quanto, Ascend and ComfyUI write. Engines go by some of
// these even where config.json names no quantisation.
constexpr std::string_view quantization_names =
    "*quant*_config.json recipe.yaml recipe.yml quant_log.csv *quant_summary.txt quantization_map.json "
    "quanto_qmap.json quant_model_description*.json _quantization_metadata quantization_config";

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

void record_ignored_layers(Json& config, const Layout& layout) {
  Json layers{.type = Json::Type::array};
  for (const std::string_view layer : layout.unquantized_layers) layers.items.push_back(json_string(layer));
  for (Json& member : config.items) {
    if (member.is(Json::Type::object) && lower(member.key) == "quantization_config")
      set_member(member, "ignore", layers);
  }
}

/// In the format of compressed-tensors. Activations are scaled at run time, which needs nothing stored.
Json quantization_config(const Options& options) {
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
  json.end().end();
  return parse_json(json.finish(), "the quantization_config", Failure::system);
}

/// What the layout does that a config tells of.
struct ConfigChanges {
  bool dequantized;
  bool quantized;
  bool ignored_layers;  ///< also where an earlier save quantised the weights
  bool fnuz;
  std::optional<DType> dtype;

  ConfigChanges(const Layout& layout, const Options& options)
      : dequantized(layout.conversions.contains(Conversion::dequantize)),
        quantized(layout.conversions.contains(Conversion::quantize)),
        ignored_layers(quantized || (!options.quantize && !layout.unquantized_layers.empty())),
        fnuz(layout.conversions.contains(Conversion::to_fnuz) ||
             (quantized && options.quantize == DType::f8_e4m3fnuz)),
        dtype(dequantized ? options.dtype.value_or(DType::bf16) : options.dtype) {
    const auto has_dtype = [&](const Output& output) { return output.dtype == dtype; };
    if (!options.keep_dtype.empty() && std::ranges::none_of(layout.outputs, has_dtype)) dtype.reset();
  }

  [[nodiscard]] bool any() const { return ignored_layers || fnuz || dtype; }
};

bool is_requantized(const Layout& layout) {
  return layout.conversions.contains(Conversion::dequantize) ||
         layout.conversions.contains(Conversion::quantize);
}

}  // namespace

bool describes_quantization(std::string_view name) {
  const std::string text = lower(name);
  return std::ranges::any_of(split(quantization_names, ' '), [&](std::string_view pattern) {
    return glob_matches(std::string(pattern), text);
  });
}

bool is_outdated_by_conversion(std::string_view name, const Layout& layout) {
  return is_requantized(layout) && describes_quantization(name);
}

std::optional<std::string> converted_config(const FileTree& tree, const std::string& path,
                                            const Layout& layout, const Options& options) {
  const ConfigChanges changes(layout, options);
  if (!changes.any()) return std::nullopt;
  Json config = tree.read_json(path, saved_config_limit);
  if (is_requantized(layout)) {
    edit_configs(config, [](Json& object) {
      erase_member(object, "quantization_config");
      erase_member(object, "compression_config");
    });
  }
  if (changes.dtype) record_dtype(config, *changes.dtype);
  if (changes.quantized) set_member(config, "quantization_config", quantization_config(options));
  if (changes.ignored_layers) record_ignored_layers(config, layout);
  if (changes.fnuz) edit_configs(config, record_fnuz);
  return JsonWriter(json_depth_limit).value(config).finish();
}

}  // namespace fst
