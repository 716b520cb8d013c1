#include "bench/blueprint.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "sys/json_writer.hpp"

namespace fst::bench {
namespace {

constexpr std::uint64_t most_ranks = 8;

/// Everything about a model that follows from its width: Llama's, Qwen3-MoE's or DeepSeek-V3's proportions.
class Architecture {
 public:
  Architecture(Family family, std::uint64_t hidden)
      : family_(family),
        hidden_(hidden),
        head_(std::min<std::uint64_t>(128, hidden / (is_mla() ? 4 : most_ranks))),
        heads_(std::max(hidden / (is_mla() ? 64 : head_), is_mla() ? 2 * most_ranks : most_ranks)),
        experts_(family == Family::dense ? 0 : std::clamp<std::uint64_t>(hidden / 32, most_ranks, 256)),
        inner_(family == Family::dense
                   ? hidden * 7 / 2
                   : (is_mla() ? std::max(hidden / 4, most_ranks * head_) : hidden * 3 / 8)),
        latent_(std::max(head_, hidden / 16)) {}

  [[nodiscard]] std::uint64_t hidden() const { return hidden_; }

  [[nodiscard]] std::uint64_t layer_bytes() const {
    std::vector<Weight> weights;
    add_layer(weights, 0);
    std::uint64_t bytes = 0;
    for (const Weight& weight : weights) bytes += weight.bytes();
    return bytes;
  }

  void add_layer(std::vector<Weight>& weights, std::uint64_t number) const {
    const std::string layer = fmt::format("model.layers.{}.", number);
    const auto norm = [&](const std::string& name, std::uint64_t size) {
      weights.push_back({layer + name + ".weight", DType::bf16, {size}});
    };
    const auto linear = [&](const std::string& name, std::uint64_t rows, std::uint64_t cols) {
      weights.push_back({layer + name + ".weight", is_mla() ? DType::f8_e4m3 : DType::bf16, {rows, cols}});
      if (!is_mla()) return;
      weights.push_back(
          {layer + name + ".weight_scale_inv", DType::f32, {divide_up(rows, head_), divide_up(cols, head_)}});
    };
    const auto mlp = [&](const std::string& name) {
      linear(name + ".gate_proj", inner_, hidden_);
      linear(name + ".up_proj", inner_, hidden_);
      linear(name + ".down_proj", hidden_, inner_);
    };

    norm("input_layernorm", hidden_);
    if (is_mla()) {
      linear("self_attn.q_a_proj", 3 * latent_, hidden_);
      norm("self_attn.q_a_layernorm", 3 * latent_);
      linear("self_attn.q_b_proj", heads_ * (head_ + (head_ / 2)), 3 * latent_);
      linear("self_attn.kv_a_proj_with_mqa", latent_ + (head_ / 2), hidden_);
      norm("self_attn.kv_a_layernorm", latent_);
      linear("self_attn.kv_b_proj", heads_ * 2 * head_, latent_);
    } else {
      linear("self_attn.q_proj", heads_ * head_, hidden_);
      linear("self_attn.k_proj", most_ranks * head_, hidden_);
      linear("self_attn.v_proj", most_ranks * head_, hidden_);
    }
    if (family_ == Family::moe) {
      norm("self_attn.q_norm", head_);
      norm("self_attn.k_norm", head_);
    }
    linear("self_attn.o_proj", hidden_, heads_ * head_);
    norm("post_attention_layernorm", hidden_);
    if (experts_ == 0) return mlp("mlp");
    weights.push_back({layer + "mlp.gate.weight", DType::bf16, {experts_, hidden_}});
    if (is_mla()) mlp("mlp.shared_experts");
    for (std::uint64_t expert = 0; expert < experts_; ++expert) mlp(fmt::format("mlp.experts.{}", expert));
  }

  [[nodiscard]] std::string config(std::uint64_t layers, std::uint64_t vocabulary) const {
    JsonWriter out(1);
    out.begin_object().field("model_type", is_mla() ? "deepseek_v3" : (experts_ > 0 ? "qwen3_moe" : "llama"));
    out.field("hidden_size", hidden_).field("intermediate_size", inner_).field("num_hidden_layers", layers);
    out.field("num_attention_heads", heads_).field("num_key_value_heads", is_mla() ? heads_ : most_ranks);
    out.field("vocab_size", vocabulary).field("tie_word_embeddings", false).field("torch_dtype", "bfloat16");
    if (experts_ > 0) {
      out.field(is_mla() ? "n_routed_experts" : "num_experts", experts_);
      out.field("moe_intermediate_size", inner_).field("num_experts_per_tok", 2);
    }
    if (!is_mla()) return out.field("head_dim", head_).finish();
    out.field("n_shared_experts", 1).field("first_k_dense_replace", 0);
    out.field("q_lora_rank", 3 * latent_).field("kv_lora_rank", latent_).field("v_head_dim", head_);
    out.field("qk_nope_head_dim", head_).field("qk_rope_head_dim", head_ / 2);
    out.key("quantization_config").begin_object().field("quant_method", "fp8").field("fmt", "e4m3");
    return out.field("weight_block_size", std::vector{head_, head_}).finish();
  }

 private:
  [[nodiscard]] bool is_mla() const { return family_ == Family::mla_fp8; }

  Family family_;
  std::uint64_t hidden_;
  std::uint64_t head_;  ///< also the side of an FP8 block
  std::uint64_t heads_;
  std::uint64_t experts_;
  std::uint64_t inner_;
  std::uint64_t latent_;
};

}  // namespace

Blueprint design_model(Family family, std::uint64_t bytes) {
  // The widest model that is still several layers deep. Its vocabulary takes up what the layers leave.
  constexpr std::uint64_t fewest_layers = 12;
  constexpr std::uint64_t widest = 8192;
  Architecture model(family, 64);
  while (model.hidden() < widest) {
    const Architecture wider(family, 2 * model.hidden());
    if (wider.layer_bytes() * fewest_layers > bytes) break;
    model = wider;
  }
  const std::uint64_t layers = std::max<std::uint64_t>(1, (bytes - (bytes / 20)) / model.layer_bytes());
  const std::uint64_t rest = bytes - std::min(bytes, layers * model.layer_bytes());
  const std::uint64_t token_bytes = 2 * bytes_of(DType::bf16, model.hidden());
  const std::uint64_t vocabulary = std::max<std::uint64_t>(64, round_down(rest / token_bytes, 64));

  Blueprint blueprint{{}, model.config(layers, vocabulary)};
  blueprint.weights.push_back({"model.embed_tokens.weight", DType::bf16, {vocabulary, model.hidden()}});
  for (std::uint64_t layer = 0; layer < layers; ++layer) model.add_layer(blueprint.weights, layer);
  blueprint.weights.push_back({"model.norm.weight", DType::bf16, {model.hidden()}});
  blueprint.weights.push_back({"lm_head.weight", DType::bf16, {vocabulary, model.hidden()}});
  return blueprint;
}

}  // namespace fst::bench
