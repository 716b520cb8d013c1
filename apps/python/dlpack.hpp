// Tensors as DLPack capsules.
#pragma once

#include <nanobind/nanobind.h>

#include <utility>

#include "fst/tensor.hpp"

namespace fst::python {

/// DLPack's device type and index.
std::pair<int, int> dlpack_device(DeviceId device);

/// A capsule whose consumer keeps the tensor's memory alive. Raises BufferError if DLPack cannot describe it.
nanobind::object dlpack_capsule(const Tensor& tensor, bool versioned);

/// The same memory as unsigned integers of the same width, or as bytes where elements are narrower.
Tensor as_unsigned(const Tensor& tensor);

}  // namespace fst::python
