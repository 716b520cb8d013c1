// Where a rectangle's bytes lie, in its source and in its output.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>

#include "checkpoint/catalog.hpp"
#include "plan/layout.hpp"
#include "sys/numbers.hpp"

namespace fst {

/// Whether each row's peak can be taken as the row passes, with no need to hold the tensor.
inline bool takes_row_peaks(const CopyRect& rect, const SourceTensor& source) {
  const std::uint64_t cols = last_dimension(source.shape);
  return needs_peaks(rect) && rect.grid.block_rows == 1 && rect.grid.block_cols >= cols &&
         bytes_of(source.dtype, cols) <= 256 * KiB;
}

/// The bytes of the file that a rectangle reads. A peak depends on bytes outside the rectangle's own
/// rectangle.
inline Extent source_extent(const CopyRect& rect, const SourceTensor& source) {
  if (needs_peaks(rect)) {
    const std::uint64_t row_bytes = bytes_of(source.dtype, last_dimension(source.shape));
    if (!takes_row_peaks(rect, source)) return {source.offset, 1, source.bytes, source.bytes};
    return {source.offset + (rect.row * row_bytes), rect.rows, row_bytes, row_bytes};
  }
  return {source.offset + bytes_of(source.dtype, (rect.row * rect.source_cols) + rect.col), rect.rows,
          bytes_of(source.dtype, rect.cols), bytes_of(source.dtype, rect.source_cols)};
}

/// A whole output, in its unpadded bytes.
inline Extent whole_extent(const Output& output) {
  if (output.row_stride == 0 || output.bytes == 0) return {0, 1, output.bytes, output.bytes};
  const std::uint64_t row_bytes = bytes_of(output.dtype, output.shape.back());
  return {0, output.bytes / row_bytes, row_bytes, row_bytes};
}

/// Where unpadded bytes of an output lie in its memory. In a padded output, no row may cross a row's end.
inline Extent in_memory(const Output& output, const Extent& unpadded) {
  if (output.row_stride == 0 || output.bytes == 0) return unpadded;
  const std::uint64_t row_bytes = bytes_of(output.dtype, output.shape.back());
  return {(unpadded.offset / row_bytes * output.row_stride) + (unpadded.offset % row_bytes), unpadded.rows,
          unpadded.row_bytes, output.row_stride};
}

inline std::uint64_t memory_bytes(const Output& output) {
  const Extent whole = in_memory(output, whole_extent(output));
  return whole.rows * whole.pitch;
}

/// The term that rows at `data` add to the CRC of the output that they are `unpadded` of.
inline Region region_of(const Output& output, const Extent& unpadded, const std::byte* data,
                        std::uint64_t pitch) {
  return {data, unpadded.rows, unpadded.row_bytes, pitch, unpadded.pitch, output.bytes - unpadded.end()};
}

}  // namespace fst
