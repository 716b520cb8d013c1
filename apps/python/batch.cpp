#include "batch.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "destination.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace nb = nanobind;

namespace fst::python {
namespace {

using Sizes = std::vector<std::uint64_t>;

/// The fields of one fstload.Copy. Those that were left out are None.
struct Request {
  nb::object keeper;
  nb::handle name, destination, offset, shape, strides, dtype;
};

Request request_of(nb::handle copy) {
  const bool is_sequence = nb::isinstance<nb::tuple>(copy) || nb::isinstance<nb::list>(copy);
  const nb::tuple fields = !is_sequence                      ? nb::tuple()
                           : nb::isinstance<nb::tuple>(copy) ? nb::borrow<nb::tuple>(copy)
                                                             : nb::tuple(copy);
  const auto field = [&](std::size_t i) {
    return nb::handle(i < fields.size() ? PyTuple_GET_ITEM(fields.ptr(), i) : Py_None);
  };
  if (fields.size() < 2 || fields.size() > 6 || !nb::isinstance<nb::str>(field(0))) {
    fail(Failure::usage,
         "a {} was given as a copy, but is not one. Give a list of fstload.Copy, or of tuples (name, "
         "destination, offset, shape, strides, dtype) of which the last four are optional.",
         nb::type_name(copy.type()).c_str());
  }
  return {fields, field(0), field(1), field(2), field(3), field(4), field(5)};
}

template <class Numbers>
Numbers numbers_of(nb::handle value, std::string_view field, const StoredTensor& source) {
  Numbers numbers{};
  if (!value.is_none() && !nb::try_cast(value, numbers)) {
    fail(Failure::usage,
         "the {} of a view of tensor {} cannot be {}. Count elements, in whole numbers from 0.", field,
         quote(source.name), printable(nb::repr(value).c_str()));
  }
  return numbers;
}

DType dtype_of(nb::handle value, const StoredTensor& source) {
  std::string_view text;
  if (nb::try_cast(value, text)) {
    if (const auto named = dtype_named(text)) return *named;
  }
  const nb::object name = nb::module_::import_("fstload._dtypes").attr("stored_name")(value);
  if (nb::try_cast(name, text)) return dtype_named(text).value();
  fail(Failure::usage, "tensor {} cannot be read as {}. Give a safetensors type such as 'U8', or PyTorch's.",
       quote(source.name), printable(nb::repr(value).c_str()));
}

/// The library copies elements that are narrower than a byte as the bytes that hold them.
DType addressable(DType type) { return bits_of(type) < 8 ? DType::u8 : type; }

/// The shape of a whole tensor whose bytes are taken for `type`. The library never sees the destination's own
/// shape, so the two have to be compared here.
Sizes whole_shape(const StoredTensor& source, DType type) {
  Sizes shape(source.shape.begin(), source.shape.end());
  if (bits_of(type) == bits_of(source.dtype)) return shape;
  if (shape.empty() || shape.back() * bits_of(source.dtype) % bits_of(type) != 0) {
    fail(Failure::usage,
         "the rows of tensor {} ({} {}) do not divide into {} elements. Give the view's shape.",
         quote(source.name), name_of(source.dtype), format_shape(source.shape), name_of(type));
  }
  shape.back() = shape.back() * bits_of(source.dtype) / bits_of(type);
  return shape;
}

Copy copy_of(const Request& request, const StoredTensor& source, const Destination& destination) {
  const DType from = request.dtype.is_none() ? source.dtype : dtype_of(request.dtype, source);
  const DType to = destination.dtype;
  if (from != to && (bits_of(from) < 8 || bits_of(to) < 8) && from != DType::u8 && to != DType::u8) {
    fail(Failure::usage,
         "tensor {} cannot be converted from {} to {}. Copy packed values as they are, or as U8.",
         quote(source.name), name_of(from), name_of(to));
  }
  Copy copy{.tensor = source.name,
            .data = destination.data,
            .dtype = addressable(to),
            .shape = request.shape.is_none() ? whole_shape(source, addressable(from))
                                             : numbers_of<Sizes>(request.shape, "shape", source),
            .strides = destination.strides,
            .source_offset = numbers_of<std::uint64_t>(request.offset, "offset", source),
            .source_strides = numbers_of<Sizes>(request.strides, "strides", source)};
  if (addressable(from) != source.dtype) copy.source_dtype = addressable(from);
  if (*copy.shape != destination.shape) {
    fail(Failure::usage,
         "{}tensor {} of {} has the shape {}, but its destination has {}. Make them equal, with a view of "
         "either.",
         request.shape.is_none() ? "" : "the view of ", quote(source.name), printable(source.file),
         format_shape(*copy.shape), format_shape(destination.shape));
  }
  return copy;
}

}  // namespace

Directory::Directory(Checkpoint checkpoint, std::optional<unsigned> rank)
    : checkpoint_(std::move(checkpoint)), tensors_(checkpoint_.tensors()) {
  const auto in_other_rank = [&](const StoredTensor& tensor) { return tensor.rank != tensors_.front().rank; };
  if (std::ranges::any_of(tensors_, in_other_rank)) {
    if (!rank) {
      fail(Failure::usage, "{} is one of several saved ranks. Choose one with rank=R.",
           printable(tensors_.front().file));
    }
    std::erase_if(tensors_, [&](const StoredTensor& tensor) { return tensor.rank != *rank; });
  }
  by_name_.reserve(tensors_.size());
  for (const StoredTensor& tensor : tensors_) by_name_.emplace(tensor.name, &tensor);
}

const StoredTensor& Directory::at(std::string_view name) const {
  const auto found = by_name_.find(name);
  if (found != by_name_.end()) return *found->second;
  fail(Failure::usage, "there is no tensor {} in {}. The checkpoint's `tensors` has the names.", quote(name),
       printable(join(checkpoint_.files(), ", ", 1)));
}

nb::dict Directory::to_python() const {
  nb::dict by_name;
  for (const StoredTensor& tensor : tensors_) {
    by_name[nb::str(tensor.name.data(), tensor.name.size())] = HeldStoredTensor{tensor, checkpoint_};
  }
  return by_name;
}

Batch::Batch(const Directory& directory, nb::handle python_copies, nb::handle stream_of) {
  copies.reserve(nb::len_hint(python_copies));
  for (const nb::handle item : python_copies) {
    const Request request = request_of(item);
    const StoredTensor& source = directory.at(nb::cast<std::string_view>(request.name));
    Destination made;
    const Destination& destination =
        nb::isinstance<Destination>(request.destination)
            ? nb::cast<const Destination&>(request.destination)
            : (made = destination_of(request.destination, source.name, stream_of));
    if (device.value_or(destination.device) != destination.device) {
      fail(Failure::usage,
           "the destination of tensor {} is on {}, and that of {} on {}. Copy to each device separately.",
           quote(source.name), name_of(destination.device), quote(copies.front().tensor), name_of(*device));
    }
    device = destination.device;
    copies.push_back(copy_of(request, source, destination));
    owners.append(destination.owner);
  }
}

}  // namespace fst::python
