#include "plan/layout.hpp"

#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/selection.hpp"

namespace fst {

bool layout_needs_config(const Catalog&, const Options&) { return false; }

Layout make_layout(const Catalog& catalog, const Json&, const Json&, const Options& options) {
  if (options.tp > 1 || options.layout != Naming::hf || options.pad_rows || options.quantize ||
      options.dequantize || options.fp8 != Fp8::keep) {
    fail(Failure::usage, "This build lays out whole tensors only.");
  }
  Layout layout;
  layout.tp = std::max(catalog.saved_tp, 1U);
  for (unsigned rank = 0; rank < layout.tp; ++rank) {
    if (options.rank.value_or(rank) == rank) layout.ranks.push_back(rank);
  }
  if (options.dtype) layout.settings.emplace_back("dtype", lower(name_of(*options.dtype)));
  for (const unsigned rank : layout.ranks) {
    for (std::uint32_t index = 0; index < catalog.tensors.size(); ++index) {
      const SourceTensor& source = catalog.tensors[index];
      if (source.rank != rank || !is_selected(options, source.name)) continue;
      const bool floating = source.dtype == DType::f64 || source.dtype == DType::f32 ||
                            source.dtype == DType::f16 || source.dtype == DType::bf16;
      const DType dtype = floating ? options.dtype.value_or(source.dtype) : source.dtype;
      const std::uint64_t count = element_count(source.shape);
      layout.outputs.push_back({source.name, source.shape, dtype, rank, bytes_of(dtype, count), 0,
                                static_cast<std::uint32_t>(layout.parts.size()), count > 0 ? 1U : 0U});
      if (count == 0) continue;
      layout.parts.push_back({index, static_cast<std::uint32_t>(layout.outputs.size() - 1), count, 0, 1, 0,
                              count, 0, count, dtype == source.dtype ? Conversion::none : Conversion::cast});
    }
  }
  return layout;
}

}  // namespace fst
