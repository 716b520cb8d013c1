#include <algorithm>

#include "support/plan_request.hpp"

namespace fst::test {
namespace {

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

}  // namespace
}  // namespace fst::test
