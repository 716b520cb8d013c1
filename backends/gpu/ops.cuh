// Ops on the GPU: copies move 16 bytes a thread at any alignment, and conversions an element a thread.
#pragma once

#include "backends/gpu/tiles.cuh"
#include "ops/numerics.hpp"

namespace fst::gpu {
namespace {

__device__ void move_tile(const Op& op, unsigned tile) {
  constexpr int unit_bytes = sizeof(Unit);
  const bool zero = op.conversion == Conversion::zero;
  const unsigned row_units = units_per_row(op);
  const int cols = static_cast<int>(op.cols);
  for (unsigned i = thread_index(); i < tile_units; i += block_threads) {
    const unsigned unit = tile * tile_units + i;
    const unsigned row = unit / row_units;
    if (row >= op.rows) return;
    const std::byte* src = op.src + row * op.src_pitch;
    std::byte* dst = op.dst + row * op.dst_pitch;
    const int first = static_cast<int>((unit - row * row_units) * unit_bytes) -
                      static_cast<int>(reinterpret_cast<std::uintptr_t>(dst) % unit_bytes);
    if (first >= 0 && first <= cols - unit_bytes) {
      *reinterpret_cast<Unit*>(dst + first) = zero ? Unit{} : load_unit(src + first);
      continue;
    }
    for (int at = first < 0 ? 0 : first; at < cols && at - first < unit_bytes; ++at) {
      dst[at] = zero ? std::byte{0} : src[at];
    }
  }
}

template <class Bits>
__device__ Bits load_code(const std::byte* codes, std::uint64_t index) {
  const std::byte* address = codes + index * sizeof(Bits);
  if (reinterpret_cast<std::uintptr_t>(codes) % sizeof(Bits) == 0)
    return *reinterpret_cast<const Bits*>(address);
  Bits code = 0;
  for (unsigned i = 0; i < sizeof(Bits); ++i) code |= static_cast<Bits>(address[i]) << (8 * i);
  return code;
}

struct Value {
  float number;
  bool finite;  ///< as stored
};

__device__ Value load_value(DType type, const std::byte* codes, std::uint64_t index) {
  return with_decoder(type, [=](auto format) {
    using Format = decltype(format);
    const auto code = load_code<typename Format::Bits>(codes, index);
    return Value{Format::decode(code), code_is_finite<Format>(code)};
  });
}

template <class Bits>
__device__ void store_code(const Op& op, unsigned row, unsigned col, Bits code) {
  reinterpret_cast<Bits*>(op.dst + (op.transposed ? col : row) * op.dst_pitch)[op.transposed ? row : col] =
      code;
}

/// Gives the value as rounded.
__device__ float store_value(const Op& op, unsigned row, unsigned col, float value) {
  return with_encoder(op.to, [&](auto format) {
    const auto code = decltype(format)::encode(value);
    store_code(op, row, col, code);
    return decltype(format)::decode(code);
  });
}

__device__ unsigned element_bytes(DType type) { return bits_of(type) / 8; }

/// Calls use(Bits{}) for the unsigned type that is as wide as an element.
template <class Use>
__device__ void with_bits_of(DType type, const Use& use) {
  switch (element_bytes(type)) {
    case 1: return use(std::uint8_t{});
    case 2: return use(std::uint16_t{});
    case 4: return use(std::uint32_t{});
    default: return use(std::uint64_t{});
  }
}

/// A transposition, or a general cast.
__device__ void move_element(const Op& op, const std::byte* src, unsigned row, unsigned col) {
  std::uint64_t code = 0;
  with_bits_of(op.from, [&](auto bits) { code = load_code<decltype(bits)>(src, col); });
  if (op.conversion == Conversion::general_cast) code = cast_code(op.from, op.to, code);
  with_bits_of(op.to, [&](auto bits) { store_code(op, row, col, static_cast<decltype(bits)>(code)); });
}

__device__ std::uint32_t block_peak(std::uint32_t peak) {
  return block_reduce(peak, [](std::uint32_t a, std::uint32_t b) { return a > b ? a : b; });
}

__device__ std::uint32_t row_peak(const Op& op, unsigned row) {
  const std::byte* src = op.src + row * op.src_pitch - std::uint64_t{op.first_col} * element_bytes(op.from);
  std::uint32_t peak = 0;
  for (unsigned col = thread_index(); col < op.matrix_cols; col += block_threads) {
    peak = max(peak, peak_bits(load_value(op.from, src, col).number));
  }
  return block_peak(peak);
}

/// Calls visit(row, col, the row's source, the element's index in op.scales) for this thread's share of a
/// tile.
template <class Visit>
__device__ void for_elements(const Op& op, unsigned tile, const Visit& visit) {
  const unsigned size = op.uses_row_peaks() ? op.cols : tile_elements;
  const unsigned block_cols = op.conversion == Conversion::make_scale ? 1 : op.grid.block_cols;
  unsigned row = 0;
  unsigned col = tile * size + thread_index();
  std::uint64_t first_scale = 0;
  for (unsigned i = thread_index(); i < size; i += block_threads, col += block_threads) {
    if (col >= op.cols || i == thread_index()) {
      row += col / op.cols;
      col %= op.cols;
      if (row >= op.rows) return;
      if (op.scales != nullptr) first_scale = op.first_scale(row);
    }
    visit(row, col, op.src + row * op.src_pitch,
          op.scales != nullptr ? first_scale + (op.first_col + col) / block_cols : 0);
  }
}

template <class T>
__device__ void add_to_tally(T* total, T amount) {
  if (!block_any(amount != 0)) return;
  amount = block_reduce(amount, [](T a, T b) { return a + b; });
  if (thread_index() == 0) atomicAdd(total, amount);
}

__device__ void cast_tile(const Op& op, unsigned tile) {
  unsigned long long overflows = 0;
  for_elements(op, tile, [&](unsigned row, unsigned col, const std::byte* src, std::uint64_t scale) {
    Value value = load_value(op.from, src, col);
    if (op.conversion != Conversion::cast) {
      const float factor = op.scales != nullptr ? load_value(op.scale_type, op.scales, scale).number : 2.0F;
      value = {value.number * factor, value.finite && is_finite(factor)};
    }
    if (!is_finite(store_value(op, row, col, value.number)) && value.finite) ++overflows;
  });
  add_to_tally(&op.tally->overflows, overflows);
}

__device__ void quantize_tile(const Op& op, unsigned tile) {
  const bool making_scales = op.conversion == Conversion::make_scale;
  const DType type = making_scales ? op.scale_type : op.to;
  const std::uint32_t own_peak = op.uses_row_peaks() ? row_peak(op, tile) : 0;
  // Summed in units of the scale, in F32, for as long as the peak stays the same.
  std::uint32_t peak = 0;
  float scale = scale_for_peak(peak, type);
  float error = 0;
  float norm = 0;
  double total_error = 0;
  double total_norm = 0;
  const auto settle = [&] {
    total_error += double{scale} * scale * error;
    total_norm += double{scale} * scale * norm;
    error = norm = 0;
  };
  for_elements(op, tile, [&](unsigned row, unsigned col, const std::byte* src, std::uint64_t index) {
    const std::uint32_t next_peak =
        op.scales != nullptr ? load_code<std::uint32_t>(op.scales, index) : own_peak;
    if (next_peak != peak) {
      settle();
      peak = next_peak;
      scale = scale_for_peak(peak, type);
    }
    if (making_scales) return store_code(op, row, col, scale);
    const float value = load_value(op.from, src, col).number;
    const float exact = scaled_and_clamped(value, scale, quantized_limit(type));
    const float difference = store_value(op, row, col, exact) - exact;
    if (!is_finite(value)) return;
    error += difference * difference;
    norm += exact * exact;
  });
  if (making_scales) return;
  settle();
  add_to_tally(&op.tally->squared_error, total_error);
  add_to_tally(&op.tally->squared_norm, total_norm);
}

__device__ void find_peaks_tile(const Op& op, unsigned tile) {
  auto* peaks = reinterpret_cast<std::uint32_t*>(op.scales);
  // Nearly every value is below the peak so far, which a plain read shows without an atomic.
  const auto raise = [&](std::uint64_t index, std::uint32_t peak) {
    if (peak > *static_cast<volatile std::uint32_t*>(peaks + index)) atomicMax(peaks + index, peak);
  };
  std::uint64_t index = 0;
  std::uint32_t peak = 0;
  for_elements(op, tile, [&](unsigned, unsigned col, const std::byte* src, std::uint64_t next_index) {
    if (next_index != index) {
      raise(index, peak);
      index = next_index;
      peak = 0;
    }
    peak = max(peak, peak_bits(load_value(op.from, src, col).number));
  });
  if (!block_any(index != 0)) {  // one scale for the whole tensor: one atomic for the whole block
    peak = block_peak(peak);
    if (thread_index() != 0) return;
  }
  raise(index, peak);
}

__device__ void count_nonfinite_tile(const Op& op, unsigned tile) {
  unsigned long long nans = 0;
  unsigned long long infinities = 0;
  for_elements(op, tile, [&](unsigned, unsigned col, const std::byte* src, std::uint64_t) {
    const Value value = load_value(op.from, src, col);
    nans += is_nan(value.number) ? 1 : 0;
    infinities += !value.finite && !is_nan(value.number) ? 1 : 0;
  });
  add_to_tally(&op.tally->nans, nans);
  add_to_tally(&op.tally->infinities, infinities);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(block_threads) fst_ops(const OpBatch batch) {
  const unsigned item = batch.item_of(block_index());
  const unsigned tile = block_index() - batch.first_tile[item];
  const Op op = batch.items[item];
  if (moves_bytes(op)) return move_tile(op, tile);
  switch (op.conversion) {
    case Conversion::none:
    case Conversion::general_cast:
      return for_elements(op, tile, [&](unsigned row, unsigned col, const std::byte* src, std::uint64_t) {
        move_element(op, src, row, col);
      });
    case Conversion::to_fnuz:
      return for_elements(op, tile, [&](unsigned row, unsigned col, const std::byte* src, std::uint64_t) {
        store_code(op, row, col, e4m3_to_fnuz(load_code<std::uint8_t>(src, col)));
      });
    case Conversion::quantize:
    case Conversion::make_scale: return quantize_tile(op, tile);
    case Conversion::find_peaks: return find_peaks_tile(op, tile);
    case Conversion::count_nonfinite: return count_nonfinite_tile(op, tile);
    default: return cast_tile(op, tile);
  }
}

}  // namespace fst::gpu
