#include <algorithm>
#include <random>

#include "plan/layout.hpp"
#include "support/catch.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

using test::contains;
using Dimensions = std::vector<std::uint64_t>;

/// A checkpoint's header, config and rules, with no file behind them.
struct PlanRequest {
  Catalog catalog;
  std::string config = R"({"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": 2})";
  std::string rules;
  std::optional<std::vector<std::string>> names;

  PlanRequest& add(std::string name, DType dtype, const Dimensions& shape, unsigned rank = 0) {
    catalog.tensors.push_back(
        {std::move(name), dtype, shape, 0, 0, bytes_of(dtype, element_count(shape)), rank});
    return *this;
  }

  /// Options are written as in "tp=2 ep".
  [[nodiscard]] Layout plan(std::string_view words) const {
    Options options;
    for (const std::string_view word : split(words, ' ')) {
      const auto halves = split(word, '=');
      if (!word.empty()) options.set(halves[0], halves.size() > 1 ? halves[1] : "true");
    }
    options.rules = "my-rules.json";
    options.names = names;
    const auto parse = [](const std::string& text) {
      return text.empty() ? Json() : parse_json(text, "test", Failure::system);
    };
    return make_layout(catalog, parse(config), parse(rules), options);
  }

  [[nodiscard]] bool refuses(std::string_view words, const std::string& text,
                             Failure failure = Failure::usage) const {
    const std::string message = test::message_of(failure, [&] { (void)plan(words); });
    UNSCOPED_INFO(message);
    return contains(message, text);
  }
};

std::string outputs_text(const Layout& layout, unsigned rank = 0) {
  std::vector<std::string> lines;
  for (const Output& output : layout.outputs) {
    if (output.rank != rank) continue;
    lines.push_back(std::string(output.name) + " " + std::string(name_of(output.dtype)) +
                    format_shape(output.shape));
  }
  return join(lines, "; ");
}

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
  const Layout layout = request.plan("tp=2");
  CHECK(outputs_text(layout) ==
        "0.my_up_proj.weight U8[4, 2]; 0.up_proj.lora_A.weight U8[4, 2]; 0.up_proj.weight U8[2, 2]");
  CHECK(layout.unmatched_bytes == 16);
  request.catalog.adapter = true;
  CHECK(request.plan("tp=2").unmatched_bytes == 24);
  request.rules = R"({"rules": [{"match": "lora_A", "split": "row"}, {"match": "typo", "split": "row"}]})";
  CHECK(contains(outputs_text(request.plan("tp=2")), "lora_A.weight U8[4, 1]"));
  CHECK(contains(request.plan("tp=2").diagnostics.at(0).text, "no tensor: 'typo'"));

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
           {R"({"vllm": {"fuse": [{"into": "a"}]}})", "\"from\""}}) {
    request.rules = rules;
    CHECK(request.refuses("", text));
  }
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

TEST_CASE("names choose exactly, among the tensors that the patterns choose") {
  const std::string more = GENERATE("", " dtype=f16", " tp=2");
  PlanRequest request;
  for (const char* name : {"a", "ab", "a*", "a[b]"}) request.add(name, DType::u8, {1});
  request.names = {"a[b]", "a*", "a*"};
  CHECK(outputs_text(request.plan(more)) == "a* U8[1]; a[b] U8[1]");
  CHECK(outputs_text(request.plan("include=a?" + more)) == "a* U8[1]");
  CHECK(outputs_text(request.plan("exclude=a\\*" + more)) == "a[b] U8[1]");

  request.names.emplace();
  CHECK(request.plan(more).outputs.empty());
  CHECK(request.plan(more).diagnostics.empty());

  request.names = {"b", "a", "c"};
  const Layout partly = request.plan(more);
  CHECK(outputs_text(partly) == "a U8[1]");
  REQUIRE(partly.diagnostics.size() == 1);
  CHECK(partly.diagnostics[0].code == "pattern-unmatched");
  CHECK(partly.diagnostics[0].tensor == "b");
  CHECK(contains(partly.diagnostics[0].text, "'b', 'c' matches no"));

  request.names = {"b", "b"};
  CHECK(request.refuses(more, "matches no tensor"));
}

TEST_CASE("patterns with and without wildcards choose together, and the unmatched are reported in order") {
  PlanRequest request;
  for (const char* name : {"a", "ab", "b", "c"}) request.add(name, DType::u8, {1});
  const Layout layout = request.plan("include=x* include=c include=y include=[a]* exclude=a exclude=z");
  CHECK(outputs_text(layout) == "ab U8[1]; c U8[1]");
  REQUIRE(layout.diagnostics.size() == 2);
  CHECK(layout.diagnostics[0].text.starts_with("--include 'x*', 'y' matches no"));
  CHECK(layout.diagnostics[1].text.starts_with("--exclude 'z' matches no"));
}

TEST_CASE("names choose a fused tensor by its own name or by those of all its members") {
  PlanRequest request;
  for (const char* name : {"0.gate_proj.weight", "0.up_proj.weight", "0.norm.weight"})
    request.add(name, DType::f16, {4, 2});
  const std::string fused = "0.gate_up_proj.weight F16[8, 2]";
  request.names = {"0.gate_up_proj.weight"};
  CHECK(outputs_text(request.plan("layout=vllm")) == fused);
  CHECK(outputs_text(request.plan("layout=vllm include=*.gate_proj.* include=*.up_proj.*")) == fused);
  CHECK(request.plan("layout=vllm include=*norm*").outputs.empty());
  request.names = {"0.gate_proj.weight", "0.up_proj.weight"};
  CHECK(outputs_text(request.plan("layout=vllm")) == fused);
  request.names->pop_back();
  CHECK(request.refuses("layout=vllm", "both or neither"));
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
}  // namespace fst
