// The work that a back end does, as plain data that host and device code share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fst/dtype.hpp"
#include "ops/portable.hpp"

namespace fst {

enum class Conversion : std::uint8_t {
  none,
  cast,          ///< a floating-point type to F32, F16 or BF16
  general_cast,  ///< an integer type or BOOL to any type but FP8, and a floating-point type to F64
  to_fnuz,       ///< E4M3 codes relabelled as E4M3FNUZ, which halves their values
  double_scale,  ///< an F32, F16, BF16 or E8M0 value times two, in the same type
  dequantize,    ///< FP8 or I8 times its scale, in F32, then rounded to F32, F16 or BF16
  quantize,      ///< F64, F32, F16 or BF16 over its scale, clamped, rounded to E4M3, E4M3FNUZ or I8
  make_scale,    ///< the F32 scales that quantize uses

  // The rest are the pipeline's own; no layout holds them.
  zero,
  find_peaks,       ///< raises each block's entry in Op::scales to the largest finite magnitude in it
  count_nonfinite,  ///< into Op::tally
};

/// Which scale belongs to which element of a stack of matrices, each `matrix_rows` high and cut into blocks.
/// Scales are stored row-major, a block each; the last block of a row or column may be partial.
struct ScaleGrid {
  std::uint32_t matrix_rows = 1;
  std::uint32_t block_rows = 1;
  std::uint32_t block_cols = 1;

  [[nodiscard]] FST_PORTABLE std::uint32_t scale_cols(std::uint32_t matrix_cols) const {
    return ((matrix_cols - 1) / block_cols) + 1;
  }

  /// The row of scales that serves a row of the stack.
  [[nodiscard]] FST_PORTABLE std::uint32_t scale_row(std::uint32_t row) const {
    return (row / matrix_rows * (((matrix_rows - 1) / block_rows) + 1)) + (row % matrix_rows / block_rows);
  }
};

/// What a back end adds up about one tensor, in its own memory. Starts as zeros.
struct Tally {
  std::uint32_t crc;  ///< the linear part: see crc_math.hpp
  unsigned long long overflows;
  unsigned long long nans;
  unsigned long long infinities;
  double squared_error;  ///< of quantisation; this and the next leave out infinities and NaNs
  double squared_norm;
};

/// A 2-D strided copy with a conversion, between addresses on one device. `src` may have any alignment.
/// Element (r, c) is read at src + r * src_pitch + c * size and written at dst + r * dst_pitch + c * size
/// or, if `transposed`, at dst + c * dst_pitch + r * size. Plain copies and zeroing count in U8 elements.
/// An op has fewer than 2^31 elements.
struct Op {
  const std::byte* src = nullptr;
  std::byte* dst = nullptr;
  std::uint64_t src_pitch = 0;
  std::uint64_t dst_pitch = 0;
  std::uint32_t rows = 0;
  std::uint32_t cols = 0;
  Conversion conversion = Conversion::none;
  DType from = DType::u8;
  DType to = DType::u8;
  bool transposed = false;

  /// For dequantize, the type of `scales`. For make_scale, the type that the weight is quantised to.
  DType scale_type = DType::f32;
  /// Scales to dequantize with, or the F32 peaks that find_peaks leaves for quantize and make_scale. If it
  /// is null, those two take each row's own peak, and the whole row is readable around `src`. For make_scale,
  /// (r, c) counts scales rather than the weight's elements.
  std::byte* scales = nullptr;
  ScaleGrid grid;
  std::uint32_t matrix_cols = 0;  ///< the source's last dimension
  std::uint32_t first_row = 0;    ///< where element (0, 0) lies in the source
  std::uint32_t first_col = 0;
  Tally* tally = nullptr;

  [[nodiscard]] FST_PORTABLE bool is_byte_copy() const {
    return conversion == Conversion::none && !transposed;
  }
  [[nodiscard]] FST_PORTABLE bool uses_row_peaks() const {
    return (conversion == Conversion::quantize || conversion == Conversion::make_scale) && scales == nullptr;
  }

  /// The index in `scales` for column 0 of the source row that is this op's row r.
  [[nodiscard]] FST_PORTABLE std::uint64_t first_scale(std::uint32_t r) const {
    const std::uint32_t row =
        conversion == Conversion::make_scale ? first_row + r : grid.scale_row(first_row + r);
    return std::uint64_t{row} * grid.scale_cols(matrix_cols);
  }
};

/// Rows of bytes whose CRC is a term of a longer message's CRC. In that message the rows start
/// `message_pitch` apart, and `bytes_after` bytes follow the last one.
struct Region {
  const std::byte* data = nullptr;
  std::uint64_t rows = 1;
  std::uint64_t row_bytes = 0;
  std::uint64_t pitch = 0;
  std::uint64_t message_pitch = 0;
  std::uint64_t bytes_after = 0;
  std::uint32_t* sum = nullptr;  ///< the term is XORed into this, atomically
};

}  // namespace fst
