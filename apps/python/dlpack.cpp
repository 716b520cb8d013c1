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

DLDataTypeCode type_code(DType type) {
  using enum DType;
  // clang-format off
  switch (type) {
    case i8: case i16: case i32: case i64: return kDLInt;
    case u8: case u16: case u32: case u64: return kDLUInt;
    case f16: case f32: case f64: return kDLFloat;
    case bf16: return kDLBfloat;
    case c64: return kDLComplex;
    case boolean: return kDLBool;
    case f8_e4m3: return kDLFloat8_e4m3fn;
    case f8_e4m3fnuz: return kDLFloat8_e4m3fnuz;
    case f8_e5m2: return kDLFloat8_e5m2;
    case f8_e5m2fnuz: return kDLFloat8_e5m2fnuz;
    case f8_e8m0: return kDLFloat8_e8m0fnu;
    case f6_e2m3: return kDLFloat6_e2m3fn;
    case f6_e3m2: return kDLFloat6_e3m2fn;
    case f4: return kDLFloat4_e2m1fn;
  }
  // clang-format on
  throw std::logic_error("unknown dtype");
}

/// F4 comes in pairs, as PyTorch has it.
DLDataType dlpack_type(DType type) {
  return {static_cast<std::uint8_t>(type_code(type)), static_cast<std::uint8_t>(bits_of(type)),
          static_cast<std::uint16_t>(type == DType::f4 ? 2 : 1)};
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

DLTensor describe(const Tensor& tensor, std::vector<std::int64_t>& shape_then_strides) {
  if (tensor.data == nullptr) refuse(tensor, "is not in memory: load without stream and dry_run");
  const std::size_t dimensions = tensor.shape.size();
  shape_then_strides.resize(2 * dimensions);
  std::int64_t* shape = shape_then_strides.data();
  std::int64_t* strides = shape + dimensions;
  std::ranges::copy(tensor.shape, shape);

  const DLDataType type = dlpack_type(tensor.dtype);
  if (tensor.dtype == DType::f4) {
    const auto pairs = static_cast<std::int64_t>(packed_row_bytes(tensor));
    shape[dimensions - 1] = pairs;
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
  const DLDevice device{static_cast<DLDeviceType>(device_type), device_index};
  return {data, device, static_cast<std::int32_t>(dimensions), type, shape, strides, 0};
}

/// nanobind's own arrays would tie each tensor to a Python object, whose release needs the GIL.
template <class Managed>
nb::object make_capsule(const Tensor& tensor) {
  auto exported = std::make_unique<Export<Managed>>();
  exported->memory = tensor.data;
  Managed& managed = exported->managed;
  if constexpr (requires { managed.version; }) managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed.dl_tensor = describe(tensor, exported->shape_then_strides);
  managed.manager_ctx = exported.get();
  managed.deleter = [](Managed* self) { delete static_cast<Export<Managed>*>(self->manager_ctx); };

  PyObject* capsule = PyCapsule_New(&managed, capsule_name<Managed>, [](PyObject* self) {
    if (PyCapsule_IsValid(self, capsule_name<Managed>) == 0) return;  // a consumer renames what it takes
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, capsule_name<Managed>));
    unused->deleter(unused);
  });
  if (capsule == nullptr) throw nb::python_error();
  static_cast<void>(exported.release());
  return nb::steal(capsule);
}

}  // namespace

std::pair<int, int> dlpack_device(DeviceId device) {
  return {std::array{kDLCPU, kDLCUDA, kDLROCM}.at(static_cast<std::size_t>(device.kind)), device.index};
}

std::optional<DeviceId> device_from_dlpack(DLDevice device) {
  // clang-format off
  switch (device.device_type) {
    case kDLCPU: case kDLCUDAHost: case kDLROCMHost: return DeviceId{};
    case kDLCUDA: case kDLCUDAManaged: return DeviceId{DeviceKind::cuda, device.device_id};
    case kDLROCM: return DeviceId{DeviceKind::rocm, device.device_id};
    default: return std::nullopt;
  }
  // clang-format on
}

std::optional<DType> dtype_from_dlpack(DLDataType type) {
  if (type.bits * type.lanes % 8 != 0) return std::nullopt;
  for (unsigned number = 0; number <= static_cast<unsigned>(DType::u64); ++number) {
    const DLDataType known = dlpack_type(static_cast<DType>(number));
    if (known.code == type.code && known.bits == type.bits && known.lanes == type.lanes) {
      return static_cast<DType>(number);
    }
  }
  return std::nullopt;
}

nb::object dlpack_capsule(const Tensor& tensor, bool versioned) {
  return versioned ? make_capsule<DLManagedTensorVersioned>(tensor) : make_capsule<DLManagedTensor>(tensor);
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
