#include <algorithm>
#include <random>

#include "support/plan_request.hpp"

namespace fst::test {
namespace {

/// The first of layout.hpp's promises that a rectangle breaks, if any. It marks the elements that it writes.
std::string broken_promise(const Catalog& catalog, const Output& output, const CopyRect& rect,
                           std::vector<bool>& written) {
  const SourceTensor& source = catalog.tensors.at(rect.source);
  std::uint64_t count = element_count(source.shape);
  std::uint64_t last = source.shape.empty() ? 1 : source.shape.back();
  if (rect.conversion == Conversion::make_scale) {
    const std::uint64_t scale_rows = count / last / rect.grid.block_rows;
    last /= rect.grid.block_cols;
    count = scale_rows * last;
  }
  if (rect.rows == 0 || rect.cols == 0) return "empty";
  if (rect.col + rect.cols > rect.source_cols) return "past a row of the source";
  if ((rect.row + rect.rows) * rect.source_cols > count) return "past the source";
  if ((rect.transposed || rect.conversion >= Conversion::dequantize) && rect.source_cols != last) {
    return "not in the source's rows";
  }
  if ((rect.conversion == Conversion::none) && source.dtype != output.dtype) return "changes type";
  if (output.row_stride != 0) {
    const std::uint64_t across = rect.transposed ? rect.rows : rect.cols;
    if (rect.to_pitch != output.shape.back() || rect.to % rect.to_pitch + across > rect.to_pitch) {
      return "crosses a padded row";
    }
  }
  for (const std::uint64_t edge : {rect.source_cols, rect.col, rect.cols, rect.to, rect.to_pitch}) {
    if (edge * bits_of(output.dtype) % 8 != 0) return "inside a byte";
  }
  for (std::uint64_t r = 0; r < rect.rows; ++r) {
    for (std::uint64_t c = 0; c < rect.cols; ++c) {
      const std::uint64_t at = rect.to + (rect.transposed ? c * rect.to_pitch + r : r * rect.to_pitch + c);
      if (at >= written.size()) return "past the output";
      if (written[at]) return "overlaps";
      written[at] = true;
    }
  }
  return "";
}

PlanRequest random_request(std::mt19937& random) {
  const auto pick = [&](std::initializer_list<std::uint64_t> from) {
    return from.begin()[random() % from.size()];
  };
  const std::uint64_t kv_heads = pick({1, 2, 3, 4});
  const std::uint64_t heads = kv_heads * pick({1, 2, 4});
  const std::uint64_t head = pick({1, 2, 4});
  const std::uint64_t hidden = pick({1, 3, 8, 128});
  const std::uint64_t inner = pick({4, 6, 8, 24});
  const std::uint64_t experts = pick({1, 3, 4});
  const std::uint64_t format = pick({0, 0, 0, 1, 2, 3, 4});
  const bool in_out = pick({0, 1}) == 1;

  PlanRequest request;
  request.config = std::string(R"({"model_type": ")") + (in_out ? "gpt_oss" : "qwen3_moe") +
                   R"(", "quantization_config": {"weight_block_size": [2, 2]}, "num_attention_heads": )" +
                   std::to_string(heads) + R"(, "num_key_value_heads": )" + std::to_string(kv_heads) +
                   R"(, "intermediate_size": )" + std::to_string(inner) + "}";
  request.rules =
      R"({"rules": [{"match": "c_fc", "split": "column", "segments": [1, 1], "stored": "in_out"}]})";
  const auto linear = [&](const std::string& name, Dimensions shape) {
    if (format == 4 && element_count(shape) % 2 != 0) shape.back() *= 2;
    request.add(name, format == 0 ? DType::f32 : format == 4 ? DType::f4 : DType::f8_e4m3, shape);
    if (format == 0 || format == 4) return;
    shape.end()[-2] = format == 1 ? divide_up(shape.end()[-2], 2) : shape.end()[-2];
    shape.back() = format == 1 ? divide_up(shape.back(), 2) : 1;
    request.add(name + "_scale", DType::f32, format == 3 ? Dimensions() : shape);
  };
  request.add("embed_tokens.weight", DType::f32, {pick({1, 5, 70}), hidden});
  linear("0.q_proj.weight", {heads * head, hidden});
  linear("0.k_proj.weight", {kv_heads * head, hidden});
  linear("0.v_proj.weight", {kv_heads * head, hidden});
  linear("1.qkv_proj.weight", {(heads + 2 * kv_heads) * head, hidden});
  linear("1.o_proj.weight", {hidden, heads * head});
  linear("1.c_fc.weight", {hidden, 2 * inner});
  for (std::uint64_t expert = 0; expert < experts; ++expert) {
    const std::string prefix = "0.experts." + std::to_string(expert);
    linear(prefix + ".w1.weight", {inner, hidden});
    linear(prefix + ".w2.weight", {hidden, inner});
    linear(prefix + ".w3.weight", {inner, hidden});
  }
  linear("1.experts.gate_up_proj", {experts, in_out ? hidden : 2 * inner, in_out ? 2 * inner : hidden});
  linear("1.experts.down_proj", {experts, in_out ? inner : hidden, in_out ? hidden : inner});
  request.add("scalar", DType::f32, {}).add("2.up_proj.weight", DType::f32, {0, 4});
  return request;
}

TEST_CASE("rectangles stay in bounds, never overlap, and fill their outputs") {
  std::mt19937 random(4);
  const std::vector<std::string> conversions = {
      "", "", "dtype=f16", "fp8=fnuz", "dequantize dtype=f32", "quantize=fp8", "quantize=int8 scale=tensor"};
  unsigned planned = 0;
  for (int trial = 0; trial < 1200; ++trial) {
    const PlanRequest request = random_request(random);
    std::string options = "tp=" + std::to_string(1 + random() % 4) + " ";
    options += conversions[random() % conversions.size()];
    for (const char* option : {" ep", " layout=vllm", " pad-rows"})
      options += random() % 2 == 0 ? option : "";
    Layout layout;
    try {
      layout = request.plan(options);
    } catch (const Error& error) {
      REQUIRE(error.failure() == Failure::usage);
      continue;
    }
    ++planned;
    std::string broken;
    std::size_t rects = 0;
    for (const Output& output : layout.outputs) {
      std::vector<bool> written(element_count(output.shape));
      if (output.first_rect != rects || output.bytes != bytes_of(output.dtype, written.size()))
        broken = "counts";
      rects += output.rect_count;
      for (const CopyRect& rect : layout.rects_of(output)) {
        broken += &layout.outputs.at(rect.output) != &output
                      ? "another's rectangle"
                      : broken_promise(request.catalog, output, rect, written);
      }
      if (!output.name.starts_with("embed") &&
          std::find(written.begin(), written.end(), false) != written.end()) {
        broken += " a hole";
      }
      if (!broken.empty())
        FAIL("trial " << trial << ", " << options << ", " << output.name << ": " << broken);
    }
    REQUIRE(rects == layout.rects.size());
    REQUIRE(std::ranges::is_sorted(layout.outputs, {}, &Output::rank));
  }
  CHECK(planned > 250);
}

TEST_CASE("settings record what changes bytes") {
  PlanRequest request;
  request.add("up_proj.weight", DType::f32, {4, 4});
  CHECK(request.plan("tp=1 rank=0 ep pad-rows include=*").settings.empty());
  CHECK(request.plan("tp=2 ep layout=vllm dtype=half quantize=int8 scale=tensor").settings ==
        Settings{{"tp", "2"},
                 {"ep", "true"},
                 {"layout", "vllm"},
                 {"dtype", "f16"},
                 {"quantize", "int8"},
                 {"scale", "tensor"}});
  const auto settings_with = [&](const char* rules) {
    request.rules = rules;
    return request.plan("pad-rows").settings;
  };
  const Settings by_row = settings_with(R"({"rules": [{"match": "a", "split": "row"}]})");
  CHECK(by_row == settings_with(R"({"RULES": [{"split": "Row", "comment": "x", "match": ["a"]}]})"));
  CHECK(by_row != settings_with(R"({"rules": [{"match": "a", "split": "column"}]})"));
  CHECK(request.plan("").settings.empty());  // the rules are not consulted
}

TEST_CASE("vLLM's fused tensors are whole or not made") {
  PlanRequest request;
  request.add("0.gate_proj.weight", DType::f16, {4, 2}).add("0.up_proj.weight", DType::f16, {4, 2});
  request.add("0.kv.q_proj.weight", DType::f16, {8, 2});
  CHECK(outputs_text(request.plan("layout=vllm")) ==
        "0.gate_up_proj.weight F16[8, 2]; 0.kv.q_proj.weight F16[8, 2]");
  CHECK(outputs_text(request.plan("layout=vllm include=*gate_up*")) == "0.gate_up_proj.weight F16[8, 2]");
  CHECK(request.refuses("layout=vllm include=*.up_proj*", "both or neither"));
  request.catalog.tensors[1].dtype = DType::bf16;
  CHECK(request.refuses("layout=vllm", "differ in type"));
  request.add("0.gate_up_proj.weight", DType::f16, {8, 2});
  CHECK(request.refuses("layout=vllm", "would have that name"));
  CHECK(PlanRequest().add("0.attention.wq.weight", DType::f16, {8, 2}).refuses("layout=vllm", "reorders"));
}

TEST_CASE("a remark about tensors names the first of them") {
  PlanRequest request;
  request.add("0.norm.weight", DType::f16, {2}).add("0.q_proj.weight", DType::i8, {8, 2});
  request.add("0.rotary_emb.inv_freq", DType::f32, {2});
  const Layout layout = request.plan("layout=vllm dequantize");
  const auto tensor_of = [&](std::string_view code) {
    const auto found = std::ranges::find(layout.diagnostics, code, &Diagnostic::code);
    return found == layout.diagnostics.end() ? "no such remark" : found->tensor;
  };
  CHECK(tensor_of("skipped-for-vllm") == "0.rotary_emb.inv_freq");
  CHECK(tensor_of("scale-missing") == "0.q_proj.weight");
  CHECK(tensor_of("left-unfused") == "0.q_proj.weight");
}

TEST_CASE("saved ranks keep their tensors") {
  PlanRequest request;
  request.catalog.saved_tp = 2;
  request.add("up_proj.weight", DType::f16, {6, 2}, 1).add("up_proj.weight", DType::f16, {4, 2}, 0);
  CHECK(outputs_text(request.plan(""), 0) == "up_proj.weight F16[4, 2]");
  CHECK(outputs_text(request.plan("tp=2 rank=1 dtype=f32"), 1) == "up_proj.weight F32[6, 2]");
  CHECK(request.plan("rank=1").outputs.size() == 1);
  CHECK(request.refuses("tp=1", "already split"));
  CHECK(request.refuses("quantize=fp8", "original checkpoint"));
}

}  // namespace
}  // namespace fst::test
