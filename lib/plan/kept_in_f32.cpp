#include "plan/kept_in_f32.hpp"

#include <algorithm>
#include <string>

#include "sys/text.hpp"

namespace fst::plan {
namespace {

// In any model: routers' biases, which differ in their last bits, and the state-space layers' rates of decay,
// whose errors grow with every token.
constexpr std::string_view f32_endings[] = {"correction_bias", "expert_bias", "router_bias",
                                            "A_log",           "dt_bias",     ".D"};

/// Each member is a list of words. As in transformers, a fragment may occur anywhere in a tensor's name.
/// Where transformers renames a tensor as it loads it, both names are here.
struct KeptByFamily {
  std::string_view model_types;
  std::string_view fragments;
  std::string_view fragments_for_f16;  ///< of tensors that need only the range, which BF16 has
};

// From transformers' _keep_in_fp32_modules and _keep_in_fp32_modules_strict, and vLLM's F32 parameters.
constexpr KeptByFamily kept_by_family[] = {
    {"axk1 axk2 bailing_hybrid bailing_moe bailing_moe_linear beam deepseek_ocr2 deepseek_v2 deepseek_v3 "
     "deepseek_v32 dots1 dots3_note ernie4_5_moe ernie4_5_moe_vl ernie4_5_vl_moe exaone_moe flint glm4_moe "
     "glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa hy_v3 hy_v4 hy_v4_vl inkling2 inkling2_loop kimi_k2 "
     "kimi_linear mimo_v2_flash minicpm5_moe minimax_m2 minimax_m3 minimax_m3_vl mistral_large4 muse_spark "
     "nemotron_h param2moe sarvam_mla sarvam_moe solar_open step3p5 step5 unlimited_ocr",
     "gate.weight", ""},
    {"axk2 deepseek_v32 deepseek_v4 glm5_next glm_moe_dsa kimi_k3 mistral_large4", "indexer.k_norm",
     "indexer.weights_proj"},
    {"bailing_hybrid glm5_next kimi_k3 kimi_linear", "conv1d", ""},
    {"deepseek_v4 deepseek_v41 glm5_next", "hc_attn_ hc_ffn_ hc_head attn_hc. ffn_hc. .ape _ape", ""},
    {"deepseek_v4 deepseek_v41", "sink position_bias gate.bias norm", "compressor.wkv compressor.wgate"},
    {"afmoe gpt_oss", "", "norm"},
    {"apertus1p5", "vision_tokenizer audio_tokenizer", ""},
    {"blip-2", "", "qformer"},
    {"blip-2 instructblip instructblipvideo", "", "query_tokens"},
    {"cohere_asr_v2", "alignment_head", ""},
    {"dots3_note", "gate_weight", ""},
    {"ergo", "embed_tokens tok_embeddings norm residual_gate residual.scale mlp.gate.linear gate_kernel", ""},
    {"esmfold2", "fourier norm.weight norm.bias norm_mix norm_start norm_single boundaries distogram_head",
     ""},
    {"flint", "sinks softmax_offset", ""},
    {"gemma3n", "correct_output_scale", ""},
    {"gradium_phonon_tts pocket_tts", "latent_mean latent_std freqs", ""},
    {"granite_speech5", "conv.norm", ""},
    {"hy_v4 hy_v4_vl", "fn scale base weights_proj k_norm sink lm_head", ""},
    {"inkling inkling_mm_model", "sconv gate.global_scale gate.bias", ""},
    {"inkling2 inkling2_loop",
     "conv gate.bias attention_input mlp_input final_input message_input message_gate_proj forget_gate_proj "
     "_queries output_query",
     "message_gate.down_proj"},
    {"kyutai_speech_to_text", "codec_model", ""},
    {"longcat_flash", "", "classifier.weight"},
    {"mistral_large4", "rotary_emb lerope", ""},
    {"mt5 pop2piano t5 udop umt5", "", ".wo."},
    {"muse_spark", "residual_gate", ""},
    {"nemotron3_5_transcribe", "audio_tower multi_modal_projector", ""},
    {"openai_privacy_filter", "sinks", ""},
    {"rwkv", "", "time_decay time_first"},
    {"slanext", "structure_attention_cell structure_generator", ""},
    {"step5", "ssmax_s", ""},
    {"voxtral", "embed_positions", ""},
};

/// One spelling for "deepseek_v3", "deepseek_v3_text" and the class "DeepseekV3ForCausalLM".
std::string family_stem(std::string_view name) {
  std::string stem = lower(trim(name));
  std::erase_if(stem, [](char c) { return c == '_' || c == '-'; });
  for (const std::string_view ending : {"forcausallm", "forconditionalgeneration", "model", "text"}) {
    if (stem.ends_with(ending)) stem.resize(stem.size() - ending.size());
  }
  return stem;
}

}  // namespace

KeptInF32::KeptInF32(const ModelConfig& config, DType target) {
  std::vector<std::string> stems = config.family_names();
  std::ranges::transform(stems, stems.begin(), family_stem);
  const auto is_named = [&](std::string_view type) {
    return std::ranges::count(stems, family_stem(type)) > 0;
  };
  const auto add = [&](std::string_view words) {
    if (!words.empty()) std::ranges::copy(split(words, ' '), std::back_inserter(fragments_));
  };
  for (const KeptByFamily& row : kept_by_family) {
    if (std::ranges::none_of(split(row.model_types, ' '), is_named)) continue;
    add(row.fragments);
    if (target == DType::f16) add(row.fragments_for_f16);
  }
}

bool KeptInF32::covers(std::string_view tensor) const {
  return std::ranges::any_of(f32_endings,
                             [&](std::string_view ending) { return tensor.ends_with(ending); }) ||
         std::ranges::any_of(fragments_, [&](std::string_view fragment) {
           return tensor.find(fragment) != std::string_view::npos;
         });
}

}  // namespace fst::plan
