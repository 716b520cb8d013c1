#include "destination.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <unordered_map>

#include "dlpack.hpp"
#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace fst::python {
namespace {

[[noreturn]] void refuse(std::string_view name, std::string_view reason) {
  fail(Failure::usage, "the destination of tensor {} {}.", quote(name), reason);
}

/// Turns what an array's library raised into a refusal. KeyboardInterrupt and its like pass.
[[noreturn]] void refuse_export(std::string_view name, nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw std::move(error);
  refuse(name,
         fmt::format("has no plain writable memory ({}). Give a writable, strided array on the CPU or a "
                     "GPU, and not a meta or sparse one",
                     printable(nb::str(error.value()).c_str())));
}

DeviceId device_or_refuse(DLDevice device, std::string_view name) {
  const auto known = device_from_dlpack(device);
  if (!known) {
    refuse(name, fmt::format("is on a device of DLPack type {}. Move it to the CPU, or to a CUDA or ROCm GPU",
                             static_cast<int>(device.device_type)));
  }
  return *known;
}

Destination describe(const DLTensor& tensor, nb::object owner, std::string_view name) {
  const auto dtype = dtype_from_dlpack(tensor.dtype);
  if (!dtype) refuse(name, "has an element type that safetensors lacks. Load another type, and convert that");
  Destination destination{.owner = std::move(owner),
                          .device = device_or_refuse(tensor.device, name),
                          .dtype = *dtype,
                          .shape = {tensor.shape, tensor.shape + tensor.ndim}};
  if (destination.bytes() == 0) return destination;
  if (tensor.data == nullptr) refuse(name, "has no memory, as its storage was freed. Allocate it first");
  destination.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  if (tensor.strides == nullptr) return destination;

  bool dense = true;
  std::int64_t dense_stride = 1;
  for (int i = tensor.ndim; i-- > 0; dense_stride *= tensor.shape[i]) {
    if (tensor.shape[i] == 1) continue;
    if (tensor.strides[i] < 0) refuse(name, "has a negative stride. Load it unreversed, and reverse that");
    dense = dense && tensor.strides[i] == dense_stride;
  }
  for (int i = 0; !dense && i < tensor.ndim; ++i) {
    destination.strides.push_back(std::max<std::int64_t>(tensor.strides[i], 0));
  }
  return destination;
}

/// What is the same for all arrays of one Python type.
struct ArrayType {
  nb::object keeper;  ///< so that no other type takes its address
  bool is_torch = false;
  bool intercepts_operators = false;  ///< as DTensor and FakeTensor do, whose values lie elsewhere
  /// DLPack's way to describe a tensor without a Python call, which is ten times as fast. PyTorch has had it
  /// since 2.11.
  DLPackDLTensorFromPyObjectNoSync describe = nullptr;
  nb::object is_neg, untyped_storage, storage_offset;  ///< PyTorch's methods, looked up once
  nb::object storage_bytes;
};

ArrayType inspect_type(nb::handle type) {
  ArrayType found{.keeper = nb::borrow(type)};
  const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  const nb::object base = torch ? nb::getattr(torch, "Tensor", nb::none()) : nb::none();
  if (base.is_none() || PyObject_IsSubclass(type.ptr(), base.ptr()) != 1) return found;
  found.is_torch = true;
  found.intercepts_operators = !type.attr("__torch_dispatch__").is(base.attr("__torch_dispatch__"));
  found.is_neg = base.attr("is_neg");
  found.untyped_storage = base.attr("__base__").attr("untyped_storage");  // a recording wraps Tensor's own
  found.storage_offset = base.attr("storage_offset");
  found.storage_bytes = torch.attr("UntypedStorage").attr("nbytes");
  const nb::object capsule = nb::getattr(base, "__dlpack_c_exchange_api__", nb::none());
  if (constexpr const char* label = "dlpack_exchange_api"; PyCapsule_IsValid(capsule.ptr(), label) != 0) {
    const auto* api = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), label));
    if (api->header.version.major == DLPACK_MAJOR_VERSION)
      found.describe = api->dltensor_from_py_object_no_sync;
  }
  return found;
}

const ArrayType& type_of(nb::handle array) {
  // Never destroyed: at exit the interpreter is gone first.
  static auto& types = *new std::unordered_map<PyObject*, ArrayType>;
  const nb::handle type = array.type();
  if (const auto known = types.find(type.ptr()); known != types.end()) return known->second;
  return types.emplace(type.ptr(), inspect_type(type)).first->second;
}

nb::object export_capsule(nb::handle array, std::string_view name, nb::handle stream_of) {
  const nb::object where = array.attr("__dlpack_device__")();
  const auto number = [&](int at) { return nb::cast<int>(nb::int_(nb::object(where[at]))); };
  const DeviceId device = device_or_refuse({static_cast<DLDeviceType>(number(0)), number(1)}, name);
  nb::object stream = nb::none();
  if (device.kind != DeviceKind::cpu) {
    stream = stream_of(name_of(device));
    // DLPack calls CUDA's default stream 1.
    if (device.kind == DeviceKind::cuda && stream.equal(nb::int_(0))) stream = nb::int_(1);
  }
  try {
    return array.attr("__dlpack__")("stream"_a = stream, "copy"_a = false,
                                    "max_version"_a = std::pair(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return array.attr("__dlpack__")("stream"_a = stream);  // from before DLPack 1.0
}

/// The capsule is never marked as taken, so it releases the memory itself when it goes.
Destination from_capsule(const nb::object& capsule, std::string_view name) {
  if (PyCapsule_IsValid(capsule.ptr(), capsule_name<DLManagedTensor>) != 0) {
    const void* managed = PyCapsule_GetPointer(capsule.ptr(), capsule_name<DLManagedTensor>);
    return describe(static_cast<const DLManagedTensor*>(managed)->dl_tensor, capsule, name);
  }
  const auto* managed = static_cast<const DLManagedTensorVersioned*>(
      PyCapsule_GetPointer(capsule.ptr(), capsule_name<DLManagedTensorVersioned>));
  if (managed == nullptr) throw nb::python_error();
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    refuse(name,
           fmt::format("speaks DLPack {}, which this fstload does not. Upgrade it", managed->version.major));
  }
  if ((managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0) {
    refuse(name, "is read-only. Give a writable array");
  }
  return describe(managed->dl_tensor, capsule, name);
}

Destination from_torch(nb::handle tensor, const ArrayType& type, std::string_view name,
                       nb::handle stream_of) {
  if (type.intercepts_operators) {
    refuse(name,
           fmt::format("is a {}, which has no plain memory. Give the tensor that holds its values, such "
                       "as a DTensor's to_local()",
                       nb::type_name(tensor.type()).c_str()));
  }
  Destination destination;
  if (type.describe == nullptr) {
    destination = from_capsule(export_capsule(tensor.attr("detach")(), name, stream_of), name);
  } else {
    DLTensor described{};
    if (type.describe(tensor.ptr(), &described) != 0) throw nb::python_error();
    destination = describe(described, nb::object(), name);
  }
  // The tensor would not keep the memory, as an assignment to its `data` gives it another storage.
  destination.owner = type.untyped_storage(tensor);
  if (destination.data != nullptr) {
    const auto before =
        nb::cast<std::uint64_t>(type.storage_offset(tensor)) * element_bytes(destination.dtype);
    if (before + destination.extent() > nb::cast<std::uint64_t>(type.storage_bytes(destination.owner))) {
      refuse(name, "reaches beyond its storage, which was shrunk. Allocate it first");
    }
  }
  // DLPack cannot say that PyTorch will read the memory with another sign.
  if (nb::cast<bool>(type.is_neg(tensor)) ||
      (destination.dtype == DType::c64 && nb::cast<bool>(tensor.attr("is_conj")()))) {
    refuse(name, "is a negated or conjugated view. Give the tensor that it is a view of");
  }
  return destination;
}

}  // namespace

std::uint64_t Destination::bytes() const {
  return std::accumulate(shape.begin(), shape.end(), element_bytes(dtype), std::multiplies());
}

std::uint64_t Destination::extent() const {
  if (strides.empty()) return bytes();
  std::uint64_t last = 0;
  for (std::size_t i = 0; i < shape.size(); ++i) last += (shape[i] - 1) * strides[i];
  return (last + 1) * element_bytes(dtype);
}

bool Destination::holds(std::span<const std::uint64_t> stored) const {
  if (dtype != DType::f4) return std::ranges::equal(shape, stored);
  return !shape.empty() && shape.size() == stored.size() && shape.back() * 2 == stored.back() &&
         std::equal(shape.begin(), shape.end() - 1, stored.begin());
}

Destination destination_of(nb::handle array, std::string_view name, nb::handle stream_of) {
  const ArrayType& type = type_of(array);
  if (!type.is_torch && !nb::hasattr(array, "__dlpack__")) {
    refuse(name, fmt::format("is a {}. Give a PyTorch tensor, a NumPy array or another DLPack object",
                             nb::type_name(array.type()).c_str()));
  }
  try {
    if (type.is_torch) return from_torch(array, type, name, stream_of);
    return from_capsule(export_capsule(array, name, stream_of), name);
  } catch (nb::python_error& error) {
    refuse_export(name, error);
  }
}

}  // namespace fst::python
