// The memory behind a Python array that is to be filled.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "fst/tensor.hpp"

namespace fst::python {

struct Destination {
  nanobind::object owner;  ///< keeps the memory allocated
  std::byte* data = nullptr;
  DeviceId device;
  DType dtype = DType::u8;  ///< with F4, an element of `shape` is a pair of values, as in PyTorch
  std::vector<std::uint64_t> shape;
  std::vector<std::uint64_t> strides;  ///< empty if it is dense and row-major

  [[nodiscard]] std::uint64_t bytes() const;   ///< of its elements
  [[nodiscard]] std::uint64_t extent() const;  ///< the bytes from `data` to the end of its last element

  /// Whether its shape is the one that a checkpoint's header would give as `stored`.
  [[nodiscard]] bool holds(std::span<const std::uint64_t> stored) const;
};

/// Describes a PyTorch tensor or a DLPack object that is meant for the tensor `name`, or throws Error
/// (usage). A DLPack object on a GPU is asked to finish its work on the stream that `stream_of(device)`
/// gives.
Destination destination_of(nanobind::handle array, std::string_view name, nanobind::handle stream_of);

}  // namespace fst::python
