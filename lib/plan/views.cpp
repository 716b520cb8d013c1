#include "plan/views.hpp"

#include <algorithm>

#include "ops/numerics.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// More than any address space or file holds. Staying below it keeps every later product within 64 bits.
constexpr std::uint64_t element_limit = std::uint64_t{1} << 56;

/// One dimension of a copy, with its strides in elements.
struct Axis {
  std::uint64_t length = 1;
  std::uint64_t from = 0;
  std::uint64_t to = 0;
};

/// The two dimensions that one rectangle covers. A missing one has the length 1.
struct Plane {
  const Axis* rows = nullptr;
  const Axis* cols = nullptr;
  bool transposed = false;

  [[nodiscard]] std::uint64_t row_count() const { return rows != nullptr ? rows->length : 1; }
  [[nodiscard]] std::uint64_t col_count() const { return cols != nullptr ? cols->length : 1; }
  [[nodiscard]] std::uint64_t area() const { return row_count() * col_count(); }
};

bool is_floating(DType type) { return !is_integer(type) && bits_of(type) >= 8 && type != DType::c64; }
bool is_cast_target(DType type) { return type == DType::f32 || type == DType::f16 || type == DType::bf16; }

Conversion conversion_between(DType from, DType to) {
  if (from == to) return Conversion::none;
  return is_floating(from) && is_cast_target(to) ? Conversion::cast : Conversion::general_cast;
}

std::uint64_t capped_product(std::uint64_t a, std::uint64_t b) {
  return b != 0 && a > element_limit / b ? element_limit : a * b;
}

/// The index of the last element that the axes reach from `first`, or element_limit if that is less.
std::uint64_t last_index(std::uint64_t first, std::span<const Axis> axes, std::uint64_t Axis::* stride) {
  first = std::min(first, element_limit);
  for (const Axis& axis : axes)
    first = std::min(first + capped_product(axis.length - 1, axis.*stride), element_limit);
  return first;
}

/// Orders the axes as the destination does, innermost first, and joins those that continue each other at both
/// ends.
void simplify(std::vector<Axis>& axes) {
  std::erase_if(axes, [](const Axis& axis) { return axis.length == 1; });
  std::ranges::sort(axes, {}, &Axis::to);
  std::size_t kept = 0;
  for (const Axis& axis : axes) {
    Axis* inner = kept > 0 ? &axes[kept - 1] : nullptr;
    if (inner != nullptr && axis.from == inner->from * inner->length &&
        axis.to == inner->to * inner->length) {
      inner->length *= axis.length;
    } else {
      axes[kept++] = axis;
    }
  }
  axes.resize(kept);
}

/// The plane that leaves the fewest rectangles. A rectangle's columns are adjacent in the file, and its rows
/// don't overlap there or in the destination.
Plane choose_plane(std::span<const Axis> axes) {
  Plane best;
  const auto consider = [&](const Plane& plane) {
    if (plane.area() > best.area()) best = plane;
  };
  for (const Axis& cols : axes) {
    if (cols.from != 1) continue;
    if (cols.to == 1) consider({nullptr, &cols});
    for (const Axis& rows : axes) {
      if (rows.from < cols.length) continue;
      if (cols.to == 1 && rows.to >= cols.length) consider({&rows, &cols});
      if (rows.to == 1 && cols.to >= rows.length) consider({&rows, &cols, true});
    }
  }
  for (const Axis& rows : axes) {
    if (rows.from > 0) consider({&rows, nullptr});
  }
  return best;
}

class CopySplitter {
 public:
  CopySplitter(const Catalog& catalog, std::uint32_t index, const Copy& copy)
      : catalog_(catalog),
        index_(index),
        source_(catalog.tensors[index]),
        copy_(copy),
        from_(in_whole_bytes(copy.source_dtype.value_or(source_.dtype))),
        to_(in_whole_bytes(copy.dtype.value_or(from_))),
        stored_elements_(source_.bytes / element_bytes(from_)) {}

  void split(std::vector<PlacedRect>& rects) const {
    check_types();
    std::vector<Axis> axes = list_axes();
    std::uint64_t elements = 1;
    for (const Axis& axis : axes) elements = capped_product(elements, axis.length);
    if (elements == 0) return;
    check_bounds(axes, elements);
    simplify(axes);
    const Plane plane = choose_plane(axes);
    if (elements / plane.area() > rects_per_copy_limit) {
      refuse(fmt::format(
          "its strides would take {} separate rectangles, and the limit is {}. Read it densely, and "
          "rearrange it afterwards",
          elements / plane.area(), rects_per_copy_limit));
    }
    PlacedRect first = first_rect(plane);
    first.is_slice = elements < stored_elements_;
    std::vector<Axis> outer;
    for (const Axis& axis : axes) {
      if (&axis != plane.rows && &axis != plane.cols) outer.push_back(axis);
    }
    repeat(first, outer, rects);
  }

 private:
  static DType in_whole_bytes(DType type) { return bits_of(type) < 8 ? DType::u8 : type; }

  [[noreturn]] void refuse(const std::string& cause) const {
    fail(Failure::usage, "{}: cannot copy tensor {} ({} {}): {}.",
         printable(catalog_.files[source_.file].path), quote(source_.name), name_of(source_.dtype),
         format_shape(source_.shape), cause);
  }

  void check_types() const {
    // Bytes that hold several elements are not numbers, unless the caller says what they are.
    const DType stored = copy_.source_dtype.value_or(source_.dtype);
    const DType wanted = copy_.dtype.value_or(stored);
    if (can_convert(stored, wanted) || (bits_of(stored) < 8 && wanted == DType::u8)) return;
    refuse(fmt::format(
        "there is no conversion from {} to {}. Read it as it is stored, and convert it afterwards",
        name_of(stored), name_of(wanted)));
  }

  /// The tensor's own shape, with the last dimension counted in the type that it is read as.
  [[nodiscard]] std::vector<std::uint64_t> whole_shape() const {
    std::vector<std::uint64_t> shape = source_.shape;
    if (bits_of(from_) == bits_of(source_.dtype)) return shape;
    const std::uint64_t row_bits = last_dimension(shape) * bits_of(source_.dtype);
    if (shape.empty() || row_bits % bits_of(from_) != 0)
      refuse(fmt::format("its rows are not a whole number of {} elements. Give the view a shape",
                         name_of(from_)));
    shape.back() = row_bits / bits_of(from_);
    return shape;
  }

  [[nodiscard]] std::vector<Axis> list_axes() const {
    const std::vector<std::uint64_t> whole = copy_.shape ? std::vector<std::uint64_t>() : whole_shape();
    const std::vector<std::uint64_t>& shape = copy_.shape ? *copy_.shape : whole;
    for (const auto* strides : {&copy_.source_strides, &copy_.strides}) {
      if (strides->empty() || strides->size() == shape.size()) continue;
      refuse(fmt::format("the strides {} don't fit the shape {}. Give one stride for each dimension",
                         format_shape(*strides), format_shape(shape)));
    }
    std::vector<Axis> axes(shape.size());
    std::uint64_t dense = 1;
    for (std::size_t i = shape.size(); i-- > 0; dense = capped_product(dense, shape[i])) {
      axes[i] = {shape[i], copy_.source_strides.empty() ? dense : copy_.source_strides[i],
                 copy_.strides.empty() ? dense : copy_.strides[i]};
    }
    return axes;
  }

  void check_bounds(std::span<const Axis> axes, std::uint64_t elements) const {
    if (const std::uint64_t last = last_index(copy_.source_offset, axes, &Axis::from);
        last >= stored_elements_) {
      refuse(
          fmt::format("the view is out of range: it reaches element {}, and there are {} of {}. Check its "
                      "offset, shape and strides",
                      last, stored_elements_, name_of(from_)));
    }
    const auto address = reinterpret_cast<std::uintptr_t>(copy_.data);
    if (address == 0 || address % element_bytes(to_) != 0) {
      refuse(
          fmt::format("the destination {} is null, or is not aligned for {}. Give the address of an element",
                      copy_.data, name_of(to_)));
    }
    const std::uint64_t last = last_index(0, axes, &Axis::to);
    if (last >= element_limit || address + ((last + 1) * element_bytes(to_)) < address)
      refuse("the destination's strides reach beyond any memory. They count elements, and can't be negative");
    const bool repeats =
        std::ranges::any_of(axes, [](const Axis& axis) { return axis.length > 1 && axis.to == 0; });
    if (repeats || elements > last + 1)
      refuse(
          "elements of the destination overlap each other. Give it strides under which each has its own "
          "place");
  }

  [[nodiscard]] PlacedRect first_rect(const Plane& plane) const {
    const std::uint64_t size = element_bytes(to_);
    const Axis* lines = plane.transposed ? plane.cols : plane.rows;  // as the destination sees them
    const std::uint64_t line_length = plane.transposed ? plane.row_count() : plane.col_count();
    return {.rect = {.source = index_,
                     .source_cols = plane.rows != nullptr ? plane.rows->from : plane.col_count(),
                     .rows = plane.row_count(),
                     .col = copy_.source_offset,
                     .cols = plane.col_count(),
                     .to_pitch = line_length,
                     .conversion = conversion_between(from_, to_),
                     .transposed = plane.transposed,
                     .read_as = from_},
            .dtype = to_,
            .memory = {reinterpret_cast<std::uintptr_t>(copy_.data), lines != nullptr ? lines->length : 1,
                       line_length * size, (lines != nullptr ? lines->to : line_length) * size}};
  }

  /// Appends the rectangle for every index of the axes. Each is at least 2 long, so the depth is small.
  void repeat(PlacedRect placed, std::span<const Axis> axes, std::vector<PlacedRect>& rects) const {
    if (axes.empty()) return rects.push_back(placed);
    for (std::uint64_t i = 0; i < axes.back().length; ++i) {
      repeat(placed, axes.first(axes.size() - 1), rects);
      placed.rect.col += axes.back().from;
      placed.memory.offset += axes.back().to * element_bytes(to_);
    }
  }

  const Catalog& catalog_;
  std::uint32_t index_;
  const SourceTensor& source_;
  const Copy& copy_;
  DType from_;
  DType to_;
  std::uint64_t stored_elements_;
};

}  // namespace

bool can_convert(DType from, DType to) {
  if (from == to) return true;
  const bool to_number = is_cast_target(to) || to == DType::f64;
  return (is_floating(from) && to_number) || (is_integer(from) && (to_number || is_integer(to)));
}

void split_copy(const Catalog& catalog, std::uint32_t source, const Copy& copy,
                std::vector<PlacedRect>& rects) {
  CopySplitter(catalog, source, copy).split(rects);
}

Layout layout_of_copies(const Catalog& catalog, unsigned rank, std::span<const PlacedRect> rects) {
  Layout layout{.tp = std::max(catalog.saved_tp, 1U), .ranks = {rank}};
  layout.outputs.reserve(rects.size());
  layout.rects.reserve(rects.size());
  std::uint64_t* shape =
      std::pmr::polymorphic_allocator<std::uint64_t>(layout.storage.get()).allocate(2 * rects.size());
  for (const auto& [rect, dtype, memory, is_slice] : rects) {
    const auto index = static_cast<std::uint32_t>(layout.outputs.size());
    shape[0] = memory.rows;
    shape[1] = memory.row_bytes / element_bytes(dtype);
    layout.outputs.push_back({catalog.tensors[rect.source].name,
                              {shape, 2},
                              dtype,
                              rank,
                              memory.bytes(),
                              memory.contiguous() ? 0 : memory.pitch,
                              index,
                              1});
    layout.rects.emplace_back(rect).output = index;
    layout.takes_slices = layout.takes_slices || is_slice;
    shape += 2;
  }
  return layout;
}

}  // namespace fst
