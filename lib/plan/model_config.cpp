#include "plan/model_config.hpp"

#include <algorithm>
#include <cmath>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst::plan {
namespace {

constexpr std::uint64_t config_number_limit = 1 << 24;

std::uint64_t whole_number(const Json& value, std::string_view key) {
  const double number = value.as_double().value_or(0);
  if (!(number >= 1 && number <= config_number_limit) || number != std::floor(number)) {
    fail(Failure::checkpoint,
         "The model's config gives {} as {}, which is not a whole number from 1 to {}. Mend the config.",
         quote(key), value.is(Json::Type::string) ? "the text " + quote(value.text) : quote(value.text),
         config_number_limit);
  }
  return static_cast<std::uint64_t>(number);
}

std::optional<std::uint64_t> count_in(const Json* value) {
  return value == nullptr ? std::nullopt : std::optional(whole_number(*value, value->key));
}

const Json* member_of(const Json* object, std::string_view key) {
  return object == nullptr ? nullptr : object->find(key);
}

std::string word_in(const Json* value) { return value == nullptr ? "" : lower(trim(value->text)); }

std::vector<const Json*> sections_of(const Json& config, ModelConfig::Search search) {
  std::vector<const Json*> sections = {&config};
  if (search == ModelConfig::Search::text_config) {
    if (const Json* text = config.find("text_config")) sections.insert(sections.begin(), text);
    return sections;
  }
  for (std::size_t depth = 0; depth < sections.size(); ++depth) {
    for (const std::string_view key :
         {"text_config", "llm_config", "language_config", "language_model_config", "text_model_config",
          "lm_config", "thinker_config"}) {
      const Json* inner = sections[depth]->find(key);
      if (inner == nullptr || !inner->is(Json::Type::object)) continue;
      sections.push_back(inner);
      break;
    }
  }
  std::ranges::reverse(sections);
  return sections;
}

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

}  // namespace

ModelConfig::ModelConfig(const Json& config, Search search)
    : sections_(sections_of(config, search)),
      quantization_(find({"quantization_config", "compression_config"})) {
  const Json* by_layer = search == Search::everywhere ? find({"per_layer_config"}) : nullptr;
  for (std::size_t index = 0; by_layer != nullptr && index < by_layer->items.size(); ++index) {
    const Json& entry = by_layer->items[index];
    const auto layer = by_layer->is(Json::Type::array) ? index : parse_unsigned(entry.key);
    if (layer) own_settings_[*layer] = &entry;
  }
}

const Json* ModelConfig::find(std::initializer_list<std::string_view> keys) const {
  for (const Json* section : sections_) {
    for (const std::string_view key : keys) {
      if (const Json* value = member_of(section, key)) return value;
    }
  }
  return nullptr;
}

const Json* ModelConfig::quantization(std::string_view key) const { return member_of(quantization_, key); }

std::string ModelConfig::type() const {
  const std::string type = word_in(find({"model_type"}));
  // Mistral's params.json names no type.
  return type.empty() && find({"dim"}) != nullptr && find({"n_heads"}) != nullptr ? "mistral" : type;
}

std::vector<std::string> ModelConfig::family_names() const {
  std::vector<std::string> names;
  for (const Json* section : sections_) {
    // A model with code of its own may borrow another's model_type, so its class says more.
    if (const Json* classes = section->find("architectures")) {
      for (const Json& name :
           classes->is(Json::Type::array) ? std::span(classes->items) : std::span(classes, 1))
        names.push_back(word_in(&name));
    }
    names.push_back(word_in(section->find("model_type")));
  }
  names.push_back(type());
  return names;
}

const Json* ModelConfig::at(std::string_view key) const {
  if (const auto known = found_.find(key); known != found_.end()) return known->second;
  const auto path = split(key, '.');
  const Json* value = find({path[0]});
  for (const std::string_view step : std::span(path).subspan(1)) value = member_of(value, step);
  return found_[std::string(key)] = value;
}

const Json* ModelConfig::of_layer(std::string_view key, std::optional<std::uint64_t> layer) const {
  if (const auto own = layer ? own_settings_.find(*layer) : own_settings_.end(); own != own_settings_.end()) {
    if (const Json* value = own->second->find(key)) return value;
  }
  const Json* value = at(key);
  if (!layer || value == nullptr || !value->is(Json::Type::array)) return value;
  return *layer < value->items.size() ? &value->items[*layer] : nullptr;
}

std::optional<std::uint64_t> ModelConfig::count(std::string_view key,
                                                std::optional<std::uint64_t> layer) const {
  const Json* value = of_layer(key, layer);
  return value == nullptr ? std::nullopt : std::optional(whole_number(*value, key));
}

std::string ModelConfig::word(std::string_view key, std::optional<std::uint64_t> layer) const {
  return word_in(of_layer(key, layer));
}

bool ModelConfig::lists(std::string_view key, std::uint64_t number) const {
  const Json* list = at(key);
  if (list == nullptr) return false;
  const auto [numbers, is_new] = listed_.try_emplace(list);
  for (std::size_t index = 0; is_new && index < list->items.size(); ++index) {
    if (const auto item = list->items[index].as_unsigned()) numbers->second.insert(*item);
  }
  return numbers->second.contains(number);
}

std::vector<std::string> ModelConfig::rival_keys(std::string_view word,
                                                 std::optional<std::uint64_t> usual) const {
  const auto differs = [&](const Json& value) { return value.as_unsigned() && value.as_unsigned() != usual; };
  std::vector<std::string> keys;
  for (const Json& member : sections_[0]->items) {
    std::string key = lower(member.key);
    if (key.find(word) != std::string::npos &&
        (differs(member) || std::ranges::any_of(member.items, differs)))
      keys.push_back(std::move(key));
  }
  return keys;
}

std::optional<std::uint64_t> ModelConfig::head_size() const {
  return find({"v_head_dim"}) != nullptr ? std::nullopt : count_in(find({"head_dim"}));
}

std::optional<std::uint64_t> ModelConfig::experts() const {
  const Json* value = find({"n_routed_experts", "num_local_experts", "num_experts"});
  return count_in(value != nullptr ? value : member_of(find({"moe"}), "num_experts"));
}

std::optional<std::uint64_t> ModelConfig::vocabulary() const {
  const Json* value = find({"vocab_size"});
  return value == nullptr ? std::nullopt : value->as_unsigned();
}

bool ModelConfig::ties_embeddings() const { return word_in(find({"tie_word_embeddings"})) == "true"; }

std::optional<std::uint64_t> ModelConfig::first_draft_layer() const {
  const Json* drafts = find({"num_nextn_predict_layers"});
  if (drafts == nullptr || drafts->as_double() == 0.0) return std::nullopt;
  return count_in(find({"num_hidden_layers"}));
}

std::string ModelConfig::quantization_method() const { return word_in(quantization("quant_method")); }

std::string ModelConfig::unknown_quantization() const {
  std::string method = quantization_method();
  if (!is_among(method,
                {"", "fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "compressed-tensors", "compressed_tensors",
                 "gptq", "awq", "auto-round", "modelopt", "modelopt_fp4", "quark"})) {
    return method;
  }
  std::string variant;
  if (method == "gptq") variant = word_in(quantization("checkpoint_format"));
  if (method.starts_with("compressed")) variant = word_in(quantization("format"));
  const bool known = is_among(variant, {"", "gptq", "gptq_v2", "dense", "mixed-precision"}) ||
                     variant.ends_with("-quantized");
  return known ? "" : method + " " + variant;
}

std::optional<std::array<std::uint64_t, 2>> ModelConfig::block() const {
  const Json* sizes = quantization("weight_block_size");
  if (const Json* groups = quantization("config_groups")) {
    for (const Json& group : groups->items) {
      if (sizes == nullptr) sizes = member_of(group.find("weights"), "block_structure");
    }
  }
  if (sizes == nullptr) return std::nullopt;
  if (!sizes->is(Json::Type::array) || sizes->items.size() != 2) {
    fail(Failure::checkpoint, "In the model's config, {} must be two numbers, such as [128, 128]. Mend it.",
         quote(sizes->key));
  }
  return std::array{whole_number(sizes->items[0], sizes->key), whole_number(sizes->items[1], sizes->key)};
}

bool ModelConfig::may_reorder_groups() const {
  return quantization_ == nullptr || word_in(quantization("desc_act")) == "true";
}

bool ModelConfig::symmetric() const {
  const Json* groups = quantization("config_groups");
  return groups != nullptr && !groups->items.empty() &&
         std::ranges::all_of(groups->items, [](const Json& group) {
           return word_in(member_of(group.find("weights"), "symmetric")) == "true";
         });
}

bool ModelConfig::has_kernel_layout() const {
  const std::string version = word_in(quantization("version"));
  return quantization_method() == "awq" && !version.empty() && version != "gemm";
}

}  // namespace fst::plan
