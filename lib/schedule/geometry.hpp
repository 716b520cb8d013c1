// Where a rectangle's bytes lie, in its source and in its output.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>

#include "checkpoint/catalog.hpp"
#include "plan/layout.hpp"
#include "sys/numbers.hpp"

namespace fst {

/// Whether each row's peak can be taken as the row passes, with no need for a scratch copy of the tensor.
inline bool takes_row_peaks(const CopyRect& rect, const SourceTensor& source) {
  const std::uint64_t cols = last_dimension(source.shape);
  return needs_peaks(rect) && rect.grid.block_rows == 1 && rect.grid.block_cols >= cols &&
         bytes_of(source.dtype, cols) <= 256 * KiB;
}

/// The bytes of the file that a rectangle reads. A peak depends on bytes outside the rectangle too.
inline Extent source_extent(const CopyRect& rect, const SourceTensor& source) {
  if (needs_peaks(rect)) {
    const std::uint64_t row_bytes = bytes_of(source.dtype, last_dimension(source.shape));
    if (!takes_row_peaks(rect, source)) return {source.offset, 1, source.bytes, source.bytes};
    return {source.offset + (rect.row * row_bytes), rect.rows, row_bytes, row_bytes};
  }
  const DType type = type_read(rect, source);
  return {source.offset + bytes_of(type, (rect.row * rect.source_cols) + rect.col), rect.rows,
          bytes_of(type, rect.cols), bytes_of(type, rect.source_cols)};
}

/// Whether a whole frame of a packed file can lie between two rows.
inline bool may_skip_frames(const Extent& rows) {
  return rows.rows > 1 && rows.pitch >= rows.row_bytes + frame_bytes;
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

/// Some of the rows and columns of an Extent, counted in elements.
struct Cells {
  std::uint64_t row, rows, col, cols;
};

/// Calls visit(cells) for the elements of `extent` that lie in `range`: at most a partial row, whole rows,
/// and another partial row.
template <class Visit>
void clip(const Extent& extent, std::uint64_t element_size, Range range, const Visit& visit) {
  const std::uint64_t cols = extent.row_bytes / element_size;
  const auto elements_before = [&](std::uint64_t offset) -> std::uint64_t {
    if (offset <= extent.offset) return 0;
    if (offset >= extent.end()) return extent.rows * cols;
    const std::uint64_t row = extent.rows == 1 ? 0 : (offset - extent.offset) / extent.pitch;
    return (row * cols) + std::min(cols, (offset - extent.offset - (row * extent.pitch)) / element_size);
  };
  const std::uint64_t last = elements_before(range.end);
  for (std::uint64_t at = elements_before(range.begin); at < last;) {
    const bool whole_rows = at % cols == 0 && last - at >= cols;
    const Cells cells{at / cols, whole_rows ? (last - at) / cols : 1, at % cols,
                      std::min(cols - (at % cols), last - at)};
    visit(cells);
    at += cells.rows * cells.cols;
  }
}

inline Extent within(const Extent& extent, std::uint64_t element_size, const Cells& cells) {
  return {extent.offset + (cells.row * extent.pitch) + (cells.col * element_size), cells.rows,
          cells.cols * element_size, extent.pitch};
}

/// The term that rows at `data` add to the CRC of the output that they are `unpadded` of.
inline Region region_of(const Output& output, const Extent& unpadded, const std::byte* data,
                        std::uint64_t pitch) {
  return {data, unpadded.rows, unpadded.row_bytes, pitch, unpadded.pitch, output.bytes - unpadded.end()};
}

}  // namespace fst
