#include <algorithm>

#include "support/plan_request.hpp"

namespace fst::test {
namespace {

TEST_CASE("an impossible split names the tensor, the cause and the sizes that work") {
  PlanRequest request;
  request.config = R"({"num_attention_heads": 12, "num_key_value_heads": 3})";
  request.add("a.q_proj.weight", DType::bf16, {48, 8}).add("a.k_proj.weight", DType::bf16, {12, 8});
  CHECK(request.refuses("tp=8",
                        "'a.q_proj.weight' [48, 8] cannot be split for --tp 8: its 12 attention heads"));
  CHECK(request.refuses("tp=2", "3 key-value heads"));
  CHECK(request.refuses("tp=2", "TP sizes that work: 1, 3, 6, 12."));
  CHECK(outputs_text(request.plan("tp=2 exclude=*k_proj*")) == "a.q_proj.weight BF16[24, 8]");
  request.config = "";
  CHECK(request.refuses("tp=2", "needs num_attention_heads"));

  CHECK(PlanRequest()
            .add("down_proj.weight", DType::f4, {4, 12})
            .refuses("tp=4", "packed byte. TP sizes that work: 1, 2, 3, 6."));
  CHECK(PlanRequest().add("down_proj.qweight", DType::i32, {6, 8}).refuses("tp=4", "work: 1, 2, 3, 6."));
  CHECK(PlanRequest().add("lm_head.weight", DType::f16, {100, 8}).refuses("tp=3", "padded to 128"));
  CHECK(PlanRequest().add("experts.1.w1.weight", DType::f16, {8, 8}).refuses("tp=4 ep", "only 2 experts"));
  CHECK(PlanRequest()
            .add("up_proj.weight", DType::u8, {64, 1})
            .add("up_proj.weight.absmax", DType::f32, {2})
            .refuses("tp=2", "bitsandbytes"));
}

TEST_CASE("a config whose heads don't fit the weights is refused") {
  PlanRequest request;
  request.add("k_proj.weight", DType::bf16, {32, 8});
  request.config = R"({"num_attention_heads": 8, "head_dim": 16})";
  CHECK(request.refuses("tp=4", "8 heads of 16"));
  request.config = R"({"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16})";
  CHECK(outputs_text(request.plan("tp=4")) == "k_proj.weight BF16[16, 8]");
}

TEST_CASE("a partial block of scales is not mistaken for a smaller block") {
  PlanRequest request;
  request.add("up_proj.weight", DType::f8_e4m3, {448, 128})
      .add("up_proj.weight_scale_inv", DType::f32, {4, 1});
  CHECK(request.refuses("tp=2", "cut at 224, inside a quantisation block of 128"));
  CHECK(request.plan("tp=2 dequantize").rects[0].grid.block_rows == 128);

  PlanRequest unclear;
  unclear.add("a.weight", DType::f8_e4m3, {96, 96}).add("a.weight_scale", DType::f32, {2, 2});
  CHECK(unclear.refuses("dequantize", "weight_block_size"));
  unclear.config = R"({"quantization_config": {"weight_block_size": [64, 48]}})";
  CHECK(unclear.plan("dequantize").rects[0].grid.block_rows == 64);
  CHECK(unclear.plan("dequantize").rects[0].grid.block_cols == 48);
  unclear.config = R"({"quantization_config": {"weight_block_size": [16, 16]}})";
  CHECK(unclear.refuses("dequantize", "don't fit"));
}

TEST_CASE("wild numbers in a config are errors") {
  PlanRequest request;
  request.add("q_proj.weight", DType::f16, {8, 8}).add("experts.0.w2.weight", DType::f16, {8, 8});
  for (const std::string number : {"0", "-8", "2.5", "1e30", "18446744073709551615", "NaN", "[8]", "\"8\""}) {
    request.config = R"({"num_attention_heads": )" + number + "}";
    CHECK(request.refuses("tp=2", "num_attention_heads", Failure::checkpoint));
    request.config = R"({"num_experts": )" + number + "}";
    CHECK(request.refuses("tp=2 ep", "num_experts", Failure::checkpoint));
    request.config = R"({"quantization_config": {"weight_block_size": [8, )" + number + "]}}";
    CHECK(request.refuses("dequantize", "weight_block_size", Failure::checkpoint));
  }
  request.config = R"({"Model_Type": "LLAMA", "NUM_ATTENTION_HEADS": 2.0})";
  CHECK(request.plan("tp=2").diagnostics.empty());
}

TEST_CASE("rules match whole components, and mistakes in them are named") {
  PlanRequest request;
  for (const char* name : {"0.my_up_proj.weight", "0.up_proj.lora_A.weight", "0.up_proj.weight"}) {
    request.add(name, DType::u8, {4, 2});
  }
  CHECK(request.refuses("tp=2", "'0.my_up_proj.weight' [4, 2] cannot be split: no rule"));
  const Layout layout = request.plan("tp=2 guess");
  CHECK(outputs_text(layout) ==
        "0.my_up_proj.weight U8[4, 2]; 0.up_proj.lora_A.weight U8[4, 2]; 0.up_proj.weight U8[2, 2]");
  CHECK(layout.unmatched_bytes == 16);
  request.catalog.adapter = true;
  CHECK(request.plan("tp=2").unmatched_bytes == 24);
  request.rules = R"({"rules": [{"match": "lora_A", "split": "row"}, {"match": "typo", "split": "row"}]})";
  CHECK(contains(outputs_text(request.plan("tp=2 exclude=*my_*")), "lora_A.weight U8[4, 1]"));
  CHECK(contains(request.plan("tp=2 exclude=*my_*").diagnostics.at(0).text, "no tensor: 'typo'"));

  for (const auto& [rules, text] : std::vector<std::pair<std::string, std::string>>{
           {R"({"version": 2, "new": 1})", "upgrade fst"},
           {R"({"version": 1})", "no \"rules\""},
           {R"({"rules": [{"match": "a"}, {"match": "b", "spilt": "row"}]})",
            "my-rules.json, rule 2: the key 'spilt'"},
           {R"({"rules": [{"match": "a", "split": "rows"}]})", "choose from column, row"},
           {R"({"rules": [{"match": "a", "split": "row", "Split": "column"}]})", "repeated"},
           {R"({"rules": [{"match": "*_proj"}]})", "whole dotted components"},
           {R"({"rules": [{"match": "a..b"}]})", "whole dotted components"},
           {R"({"rules": [{"split": "row"}]})", "no \"match\""},
           {R"({"rules": ["a"]})", "object"},
           {R"({"rules": [{"match": "a", "split": "row", "segments": [0]}]})", "whole number"},
           {R"({"rules": [{"match": "a", "split": "row", "segments": [1, "heads"]}]})", "must all"},
           {R"({"rules": [{"match": "a", "split": "row", "segments": {"heads": 2}}]})", "needs \"of\""},
           {R"({"rules": [{"match": "a", "split": "row", "size": 2}]})", "only a replicated"},
           {R"({"sizes": {"a": "b - c"}})", "joined by +, * and /"},
           {R"({"sizes": {"a": {"if": {"b": 1}}}})", "no \"then\""},
           {R"({"vllm": {"fuse": [{"into": "a"}]}})", "\"from\""}}) {
    request.rules = rules;
    CHECK(request.refuses("", text));
  }
}

}  // namespace
}  // namespace fst::test
