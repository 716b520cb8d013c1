#include "dlpack.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "sys/text.hpp"

namespace nb = nanobind;

namespace fst::python {
namespace {

// The layouts and numbers below are those of DLPack 1.1. nanobind's own arrays would tie each tensor to a
// Python object, whose release needs the GIL.
struct DlType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
};

struct DlTensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t dimensions;
  DlType type;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct DlUnversioned {
  static constexpr const char* capsule_name = "dltensor";
  DlTensor tensor;
  void* context;
  void (*release)(DlUnversioned*);
};

struct DlVersioned {
  static constexpr const char* capsule_name = "dltensor_versioned";
  std::uint32_t major = 1;
  std::uint32_t minor = 1;
  void* context;
  void (*release)(DlVersioned*);
  std::uint64_t flags;
  DlTensor tensor;
};

std::uint8_t type_code(DType type) {
  using enum DType;
  // clang-format off
  switch (type) {
    case i8: case i16: case i32: case i64: return 0;
    case u8: case u16: case u32: case u64: return 1;
    case f16: case f32: case f64: return 2;
    case bf16: return 4;
    case c64: return 5;
    case boolean: return 6;
    case f8_e4m3: return 10;
    case f8_e4m3fnuz: return 11;
    case f8_e5m2: return 12;
    case f8_e5m2fnuz: return 13;
    case f8_e8m0: return 14;
    case f6_e2m3: return 15;
    case f6_e3m2: return 16;
    case f4: return 17;
  }
  // clang-format on
  throw std::logic_error("unknown dtype");
}

[[noreturn]] void refuse(const Tensor& tensor, std::string_view reason) {
  throw nb::buffer_error(fmt::format("tensor {} ({} {}) {}.", quote(tensor.name), name_of(tensor.dtype),
                                     format_shape(tensor.shape), reason)
                             .c_str());
}

/// The bytes in a row of a tensor whose elements are narrower than a byte.
std::uint64_t packed_row_bytes(const Tensor& tensor) {
  const std::uint64_t bits = (tensor.shape.empty() ? 1 : tensor.shape.back()) * bits_of(tensor.dtype);
  if (bits % 8 != 0) refuse(tensor, "has rows that end inside a byte, which no array can express");
  return bits / 8;
}

template <class Managed>
struct Export {
  Managed managed{};
  std::shared_ptr<std::byte> memory;
  std::vector<std::int64_t> shape_then_strides;
};

DlTensor describe(const Tensor& tensor, std::vector<std::int64_t>& shape_then_strides) {
  if (tensor.data == nullptr) refuse(tensor, "is not in memory: load without stream and dry_run");
  const std::size_t dimensions = tensor.shape.size();
  shape_then_strides.resize(2 * dimensions);
  std::int64_t* shape = shape_then_strides.data();
  std::int64_t* strides = shape + dimensions;
  std::ranges::copy(tensor.shape, shape);

  DlType type{type_code(tensor.dtype), static_cast<std::uint8_t>(bits_of(tensor.dtype)), 1};
  if (tensor.dtype == DType::f4) {  // in pairs, as PyTorch has it
    const auto pairs = static_cast<std::int64_t>(packed_row_bytes(tensor));
    shape[dimensions - 1] = pairs;
    type.lanes = 2;
  }
  std::uint64_t stride = 1;
  for (std::size_t i = dimensions; i-- > 0;) {
    strides[i] = static_cast<std::int64_t>(stride);
    const bool padded = i + 1 == dimensions && tensor.row_stride != 0;
    stride *= padded ? tensor.row_stride * 8 / type.bits / type.lanes : std::max<std::uint64_t>(shape[i], 1);
  }
  const auto [device_type, device_index] = dlpack_device(tensor.device);
  // An empty tensor has its neighbour's address, which torch.save would take for shared memory.
  void* data = tensor.bytes == 0 ? nullptr : tensor.data.get();
  return {data, device_type, device_index, static_cast<std::int32_t>(dimensions), type, shape, strides, 0};
}

template <class Managed>
nb::object make_capsule(const Tensor& tensor) {
  auto exported = std::make_unique<Export<Managed>>();
  exported->memory = tensor.data;
  Managed& managed = exported->managed;
  managed.tensor = describe(tensor, exported->shape_then_strides);
  managed.context = exported.get();
  managed.release = [](Managed* self) { delete static_cast<Export<Managed>*>(self->context); };

  PyObject* capsule = PyCapsule_New(&managed, Managed::capsule_name, [](PyObject* self) {
    if (PyCapsule_IsValid(self, Managed::capsule_name) == 0) return;  // a consumer renames what it takes
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::capsule_name));
    unused->release(unused);
  });
  if (capsule == nullptr) throw nb::python_error();
  static_cast<void>(exported.release());
  return nb::steal(capsule);
}

}  // namespace

std::pair<int, int> dlpack_device(DeviceId device) {
  constexpr int cpu = 1, cuda = 2, rocm = 10;
  return {std::array{cpu, cuda, rocm}.at(static_cast<std::size_t>(device.kind)), device.index};
}

nb::object dlpack_capsule(const Tensor& tensor, bool versioned) {
  return versioned ? make_capsule<DlVersioned>(tensor) : make_capsule<DlUnversioned>(tensor);
}

Tensor as_unsigned(const Tensor& tensor) {
  const unsigned bits = bits_of(tensor.dtype);
  Tensor view = tensor;
  view.dtype = std::array{DType::u8, DType::u16, DType::u32, DType::u64}.at(std::bit_width(bits / 16));
  if (bits < 8) {
    const std::uint64_t row_bytes = packed_row_bytes(tensor);
    const auto owner = std::make_shared<std::pair<Tensor, std::vector<std::uint64_t>>>(
        tensor, std::vector(tensor.shape.begin(), tensor.shape.end()));
    owner->second.back() = row_bytes;
    view.shape = owner->second;
    view.data = {owner, tensor.data.get()};
  }
  return view;
}

}  // namespace fst::python
