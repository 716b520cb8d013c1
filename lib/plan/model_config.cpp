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

}  // namespace

ModelConfig::ModelConfig(const Json& config)
    : config_(config), quantization_(find({"quantization_config", "compression_config"})) {}

const Json* ModelConfig::find(std::initializer_list<std::string_view> keys) const {
  for (const Json* section : {config_.find("text_config"), &config_}) {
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

std::optional<std::uint64_t> ModelConfig::heads() const {
  return count_in(find({"num_attention_heads", "n_heads", "n_head"}));
}

std::optional<std::uint64_t> ModelConfig::kv_heads() const {
  const Json* value = find({"num_key_value_heads", "n_kv_heads"});
  return value != nullptr ? count_in(value) : heads();
}

std::optional<std::uint64_t> ModelConfig::head_size() const {
  return find({"v_head_dim"}) != nullptr ? std::nullopt : count_in(find({"head_dim"}));
}

std::optional<std::uint64_t> ModelConfig::intermediate_size() const {
  return count_in(find({"intermediate_size"}));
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
  return word_in(quantization("quant_method")) == "awq" && !version.empty() && version != "gemm";
}

}  // namespace fst::plan
