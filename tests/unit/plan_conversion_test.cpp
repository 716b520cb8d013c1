#include <algorithm>

#include "support/plan_request.hpp"

namespace fst::test {
namespace {

TEST_CASE("conversions refuse what they can't do exactly") {
  PlanRequest request;
  request.add("0.up_proj.weight", DType::f8_e4m3, {4, 4});
  CHECK(request.refuses("quantize=fp8 dequantize", "contradict"));
  CHECK(request.refuses("quantize=fp8 fp8=fnuz", "fp8-fnuz"));
  CHECK(request.refuses("dequantize fp8=fnuz", "one of the two"));
  CHECK(request.refuses("scale=tensor", "--quantize"));
  CHECK(request.refuses("tp=2 rank=2", "--rank 2"));
  CHECK(request.refuses("fp8=fnuz", "no scale"));
  CHECK(request.refuses("dequantize", "no scale"));
  CHECK(request.refuses("quantize=int8", "quantised already"));
  request.add("0.up_proj.weight_scale", DType::f32, {4, 1})
      .add("0.up_proj.weight_zero_point", DType::i8, {4, 1});
  CHECK(request.refuses("dequantize", "asymmetric"));
  request.config = R"({"quantization_config": {"config_groups": {"a": {"weights": {"symmetric": true}}}}})";
  CHECK(outputs_text(request.plan("dequantize")) == "0.up_proj.weight BF16[4, 4]");

  CHECK(PlanRequest().add("a.qweight", DType::i32, {4, 4}).refuses("dequantize", "packed"));
  CHECK(PlanRequest().add("up_proj.weight", DType::f16, {1, 1ULL << 32}).refuses("quantize=fp8", "limit"));
}

TEST_CASE("names that only look like scales are cast") {
  PlanRequest request;
  request.add("norm.scale", DType::f32, {4}).add("logit_scale", DType::f32, {}).add("same", DType::f16, {1});
  request.add("a.weight", DType::f8_e4m3, {4, 4}).add("a.scale", DType::f32, {1});
  const Layout layout = request.plan("dtype=f16");
  CHECK(outputs_text(layout) ==
        "norm.scale F16[4]; logit_scale F16[]; same F16[1]; a.weight F8_E4M3[4, 4]; a.scale F32[1]");
  CHECK(layout.rects[2].conversion == Conversion::none);
}

TEST_CASE("an FNUZ checkpoint is not converted twice") {
  PlanRequest request;
  request.add("a.weight", DType::f8_e4m3fnuz, {4, 4})
      .add("a.weight_scale", DType::f32, {})
      .add("k_scale", DType::f32, {});
  CHECK(std::ranges::count(request.plan("fp8=fnuz").rects, Conversion::none, &CopyRect::conversion) == 3);
}

TEST_CASE("without rules, only matrices that are plainly linear are quantised") {
  PlanRequest request;
  request.config = R"({"model_type": "novel"})";
  for (const char* name :
       {"shared", "embeddings.word_embeddings", "layer.0.moe.router.layer", "layer.0.gate",
        "layer.0.relative_attention_bias", "classifier", "output", "layer.0.attention.query"}) {
    request.add(std::string(name) + ".weight", DType::f32, {4, 4});
  }
  request.add("layer.0.A_log", DType::f32, {4, 4}).add("layer.0.conv.weight", DType::f32, {4, 4, 4});
  const Layout layout = request.plan("quantize=int8");
  CHECK(std::ranges::count(layout.outputs, DType::i8, &Output::dtype) == 1);
  CHECK(contains(outputs_text(layout),
                 "query.weight I8[4, 4]; layer.0.attention.query.weight_scale F32[4, 1]"));
}

}  // namespace
}  // namespace fst::test
