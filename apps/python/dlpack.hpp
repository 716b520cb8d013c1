// Tensors as DLPack capsules, and DLPack's names for devices and types.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <optional>
#include <type_traits>
#include <utility>

#include "fst/tensor.hpp"

namespace fst::python {

static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3,
              "fstload needs DLPack 1.3 or a later 1.x");

template <class Managed>
constexpr const char* capsule_name =
    std::is_same_v<Managed, DLManagedTensorVersioned> ? "dltensor_versioned" : "dltensor";

/// Nothing for a device that fst cannot write to. Pinned host memory is the CPU's.
std::optional<DeviceId> device_from_dlpack(DLDevice device);

/// Nothing for a type that safetensors lacks, or whose elements have no address.
std::optional<DType> dtype_from_dlpack(DLDataType type);

/// DLPack's device type and index.
std::pair<int, int> dlpack_device(DeviceId device);

/// A capsule whose consumer keeps the tensor's memory alive. Raises BufferError if DLPack cannot describe it.
nanobind::object dlpack_capsule(const Tensor& tensor, bool versioned);

/// The same memory as unsigned integers of the same width, or as bytes where elements are narrower.
Tensor as_unsigned(const Tensor& tensor);

}  // namespace fst::python
