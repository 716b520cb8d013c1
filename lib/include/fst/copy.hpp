// What a program needs to have a checkpoint read into memory of its own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "fst/dtype.hpp"

namespace fst {

/// A tensor as a checkpoint stores it. The views last as long as any copy of the Checkpoint.
struct StoredTensor {
  std::string_view name;
  DType dtype = DType::u8;
  std::span<const std::uint64_t> shape;
  unsigned rank = 0;  ///< in a folder of saved ranks; otherwise 0
  std::string_view file;
  std::uint64_t file_offset = 0;
  std::uint64_t bytes = 0;
  bool packed = false;  ///< its file is, so that `file_offset` counts from the start of the unpacked data
};

/// A view of a stored tensor, and the memory that it is to be copied to.
///
/// For every index (i, j, ...) of `shape`, the tensor's element number `source_offset + i * source_strides[0]
/// + j * source_strides[1] + ...` goes to element `i * strides[0] + j * strides[1] + ...` at `data`. Offsets
/// and strides count elements, as PyTorch's do. Empty strides mean dense and row-major.
struct Copy {
  std::string_view tensor;     ///< the name; it need only last until the call that takes the copy returns
  void* data = nullptr;        ///< on the device of the options, and aligned to the size of an element
  std::optional<DType> dtype;  ///< of the destination; without it, that of the source
  /// Without a shape, the view is the whole tensor.
  std::optional<std::vector<std::uint64_t>> shape;
  std::vector<std::uint64_t> strides;
  std::uint64_t source_offset = 0;
  std::vector<std::uint64_t> source_strides;
  /// Takes the stored bytes for another type, as PyTorch's view(dtype) does. F4 and F6 are taken for U8.
  std::optional<DType> source_dtype;
};

/// Whether a Copy can convert `from` to `to`. It rounds as PyTorch's copy_ does.
bool can_convert(DType from, DType to);

/// Memory on a device.
struct Buffer {
  std::byte* base = nullptr;
  std::uint64_t bytes = 0;
  std::shared_ptr<void> owner;  ///< kept by the tensors that lie in the buffer; may be null
};

/// A cudaStream_t or a hipStream_t. Null is the default stream. The CPU has none, and ignores it.
using GpuStream = void*;

}  // namespace fst
