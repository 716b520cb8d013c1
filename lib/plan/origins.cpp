#include "plan/origins.hpp"

#include <algorithm>

#include "plan/patches.hpp"
#include "sys/numbers.hpp"

namespace fst {
namespace {

/// A matrix of scales has one a block of its weight, but may be stored without its last dimensions of 1.
std::optional<std::vector<std::uint64_t>> shape_of_scales(std::vector<std::uint64_t> shape,
                                                          const ScaleGrid& grid, const Output& output) {
  shape.end()[-2] = divide_up(shape.end()[-2], grid.block_rows);
  shape.back() = divide_up(shape.back(), grid.block_cols);
  while (shape.size() > output.shape.size() && shape.back() == 1) shape.pop_back();
  const auto may_be_cut_to = [](std::uint64_t whole, std::uint64_t part) { return whole != 1 || part == 1; };
  return std::ranges::equal(shape, output.shape, may_be_cut_to) ? std::optional(shape) : std::nullopt;
}

}  // namespace

const std::vector<std::uint64_t>* whole_shape_of(const SourceTensor& tensor) {
  if (!tensor.origin) return &tensor.shape;
  return tensor.origin->whole_shape ? &*tensor.origin->whole_shape : nullptr;
}

std::vector<Patch> patches_of(const SourceTensor& tensor) {
  if (tensor.origin) return tensor.origin->patches;
  if (tensor.bytes == 0) return {};
  return {Patch::run(element_count(tensor.shape), 0, 0)};
}

OriginFinder::OriginFinder(const Catalog& catalog, const Layout& layout)
    : catalog_(catalog), layout_(layout) {
  for (const SourceTensor& tensor : catalog.tensors) {
    const auto* shape = whole_shape_of(tensor);
    if (shape != nullptr && element_count(*shape) == 0) empty_tensors_.emplace(tensor.name, &tensor);
  }
}

std::optional<Origin> OriginFinder::origin_of(const Output& output) const {
  Origin origin = traced(output);
  const std::uint64_t count = element_count(output.shape);
  const bool is_whole = origin.whole_shape && std::ranges::equal(*origin.whole_shape, output.shape) &&
                        (count == 0 || origin.patches == std::vector{Patch::run(count, 0, 0)});
  return is_whole ? std::nullopt : std::optional(std::move(origin));
}

/// What can't be traced counts as holding nothing, so that a merge misses it and refuses.
Origin OriginFinder::traced(const Output& output) const {
  const auto rects = layout_.rects_of(output);
  if (rects.empty()) {
    const auto empty = empty_tensors_.find(output.name);
    return empty == empty_tensors_.end() ? Origin() : Origin{*whole_shape_of(*empty->second)};
  }
  Origin origin;
  for (const CopyRect& rect : rects) {
    const SourceTensor& source = catalog_.tensors[rect.source];
    if (rect.transposed || source.name != catalog_.tensors[rects[0].source].name) return {};
    if (rect.conversion == Conversion::make_scale) {
      origin.whole_shape = shape_of_scales(source.shape, rect.grid, output);
      origin.patches.push_back(plan::patch_of(rect));
      continue;
    }
    if (const auto* shape = whole_shape_of(source)) origin.whole_shape = *shape;
    for (const Patch& held : patches_of(source))
      plan::append_overlap(plan::patch_of(rect), held.reversed(), false, origin.patches);
  }
  if (!origin.whole_shape || origin.whole_shape->size() != output.shape.size()) return {};
  origin.patches = plan::joined(std::move(origin.patches));
  return origin;
}

}  // namespace fst
