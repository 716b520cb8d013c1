// The input is a JSON object of "options", "config", "rules" and "tensors", as {name: [dtype, extents...]}.
#include "plan/layout.hpp"

#include <map>

#include "sys/numbers.hpp"
#include "target.hpp"

namespace fst::test {
namespace {

constexpr unsigned most_fuzzed_ranks = 16;
constexpr std::uint64_t most_fuzzed_elements = MiB;

Json member_or_null(const Json& json, std::string_view name) {
  const Json* member = json.find(name);
  return member != nullptr ? *member : Json();
}

/// Leaves out what no valid file could hold, and what is too large to check quickly.
Catalog fuzzed_catalog(const Json& tensors) {
  std::map<std::string, SourceTensor> by_name;
  for (const Json& entry : tensors.items) {
    if (entry.items.empty()) continue;
    SourceTensor tensor{.name = entry.key, .dtype = dtype_named(entry.items[0].text).value_or(DType::bf16)};
    std::uint64_t bound = 1;
    for (const Json& extent : std::span(entry.items).subspan(1)) {
      tensor.shape.push_back(extent.as_unsigned().value_or(1) % most_fuzzed_elements);
      bound = std::min(bound * std::max<std::uint64_t>(tensor.shape.back(), 1), GiB);
    }
    const std::uint64_t elements = element_count(tensor.shape);
    if (bound > most_fuzzed_elements || elements * bits_of(tensor.dtype) % 8 != 0) continue;
    tensor.bytes = bytes_of(tensor.dtype, elements);
    by_name[entry.key] = tensor;
  }
  Catalog catalog{.label = "fuzz", .files = {{.path = "fuzz"}}};
  for (auto& [name, tensor] : by_name) {
    tensor.offset = catalog.files[0].identity.size;
    catalog.files[0].identity.size += tensor.bytes;
    catalog.tensors.push_back(tensor);
  }
  return catalog;
}

void check_rect(const CopyRect& rect, const SourceTensor& source, const Output& output) {
  expect(rect.rows > 0 && rect.cols > 0, "a rectangle is never empty");
  const std::uint64_t last = rect.transposed ? ((rect.cols - 1) * rect.to_pitch) + rect.rows - 1
                                             : ((rect.rows - 1) * rect.to_pitch) + rect.cols - 1;
  expect(rect.to + last < element_count(output.shape), "a rectangle writes within its output");
  if (rect.conversion == Conversion::make_scale) return;
  const std::uint64_t end = ((rect.row + rect.rows - 1) * rect.source_cols) + rect.col + rect.cols;
  expect(end <= element_count(source.shape), "a rectangle reads within its source");
}

}  // namespace

void fuzz(const std::string& input) {
  const Json json = parse_json(input, "fuzz", Failure::usage);
  Options options;
  const Json given = member_or_null(json, "options");
  for (const Json& option : given.items) options.set(option.key, option.text);
  options.tp = std::min(options.tp, most_fuzzed_ranks);
  if (options.fp8 == Fp8::automatic) options.fp8 = Fp8::fnuz;

  const Catalog catalog = fuzzed_catalog(member_or_null(json, "tensors"));
  const Layout layout =
      make_layout(catalog, member_or_null(json, "config"), member_or_null(json, "rules"), options);
  for (const Output& output : layout.outputs) {
    expect(output.bytes == bytes_of(output.dtype, element_count(output.shape)),
           "a size follows from its shape");
    for (const CopyRect& rect : layout.rects_of(output))
      check_rect(rect, catalog.tensors.at(rect.source), output);
  }
}

}  // namespace fst::test
