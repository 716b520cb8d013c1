// Ops on the CPU. A conversion takes a row in runs that fit the L1 cache: decode to F32, scale, encode.
// Each stage is a simple loop, so the compiler vectorises it, and formats add up instead of multiplying.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "backends/host/host_backend.hpp"
#include "ops/numerics.hpp"
#include "ops/vectorized.hpp"

namespace fst {
namespace {

constexpr std::uint32_t run_length = 1024;
using Floats = std::array<float, run_length>;

template <class Bits>
Bits code_at(const std::byte* codes, std::size_t index) {
  Bits code;
  std::memcpy(&code, codes + (index * sizeof code), sizeof code);
  return code;
}

FST_VECTORIZED void decode(DType type, const std::byte* codes, std::size_t count, float* values) {
  with_decoder(type, [=]<class Format>(Format) {
    for (std::size_t i = 0; i < count; ++i)
      values[i] = Format::decode(code_at<typename Format::Bits>(codes, i));
  });
}

FST_VECTORIZED void encode(DType type, const float* values, std::size_t count, std::byte* codes) {
  with_encoder(type, [=]<class Format>(Format) {
    for (std::size_t i = 0; i < count; ++i) {
      const auto code = Format::encode(values[i]);
      std::memcpy(codes + (i * sizeof code), &code, sizeof code);
    }
  });
}

FST_VECTORIZED unsigned count_nonfinite(DType type, const std::byte* codes, std::size_t count) {
  return with_decoder(type, [=]<class Format>(Format) {
    unsigned nonfinite = 0;
    for (std::size_t i = 0; i < count; ++i) {
      nonfinite += code_is_finite<Format>(code_at<typename Format::Bits>(codes, i)) ? 0 : 1;
    }
    return nonfinite;
  });
}

FST_VECTORIZED std::uint32_t peak_of(DType type, const std::byte* codes, std::size_t count) {
  return with_decoder(type, [=]<class Format>(Format) {
    std::uint32_t peak = 0;
    for (std::size_t i = 0; i < count; ++i) {
      peak = std::max(peak, peak_bits(Format::decode(code_at<typename Format::Bits>(codes, i))));
    }
    return peak;
  });
}

FST_VECTORIZED void multiply(float* values, const float* factors, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) values[i] *= factors[i];
}

FST_VECTORIZED void relabel_as_fnuz(const std::byte* codes, std::size_t count, std::byte* out) {
  for (std::size_t i = 0; i < count; ++i) out[i] = std::byte{e4m3_to_fnuz(code_at<std::uint8_t>(codes, i))};
}

FST_VECTORIZED void quantize(DType type, const float* values, const float* scales, std::size_t count,
                             Floats& work, std::byte* codes, Tally& tally) {
  const float limit = quantized_limit(type);
  for (std::size_t i = 0; i < count; ++i) work[i] = scaled_and_clamped(values[i], scales[i], limit);
  encode(type, work.data(), count, codes);
  decode(type, codes, count, work.data());
  double error = 0;
  double norm = 0;
#pragma omp simd reduction(+ : error, norm)
  for (std::size_t i = 0; i < count; ++i) {
    const float restored = work[i] * scales[i];
    const float exact = is_finite(values[i]) ? values[i] : 0.0F;
    const float difference = is_finite(values[i]) ? restored - exact : 0.0F;
    error += double{difference} * difference;
    norm += double{exact} * exact;
  }
  tally.squared_error += error;
  tally.squared_norm += norm;
}

class HostConversion {
 public:
  explicit HostConversion(const Op& op) : op_(op) {}

  void run() {
    for (std::uint32_t row = 0; row < op_.rows; ++row) {
      const std::byte* source = op_.src + (row * op_.src_pitch);
      if (op_.uses_row_peaks())
        row_peak_ = peak_of(op_.from, source - (op_.first_col * from_size_), op_.matrix_cols);
      if (op_.scales != nullptr) first_scale_ = op_.first_scale(row);
      for (std::uint32_t col = 0; col < op_.cols; col += run_length) {
        const std::uint32_t count = std::min(run_length, op_.cols - col);
        const bool in_place = op_.dst != nullptr && !op_.transposed;
        convert(op_.src == nullptr ? nullptr : source + (col * from_size_), op_.first_col + col, count,
                in_place ? op_.dst + (row * op_.dst_pitch) + (col * to_size_) : column_.data());
        for (std::uint32_t i = 0; op_.transposed && i < count; ++i) {
          std::memcpy(op_.dst + ((col + i) * op_.dst_pitch) + (row * to_size_), &column_[i * to_size_],
                      to_size_);
        }
      }
    }
    if (op_.tally == nullptr) return;
    std::atomic_ref(op_.tally->overflows) += tally_.overflows;
    std::atomic_ref(op_.tally->nans) += tally_.nans;
    std::atomic_ref(op_.tally->infinities) += tally_.infinities;
    std::atomic_ref(op_.tally->squared_error) += tally_.squared_error;
    std::atomic_ref(op_.tally->squared_norm) += tally_.squared_norm;
  }

 private:
  /// Calls visit(index in Op::scales, first element, elements) for each block that a run crosses.
  template <class Visit>
  void for_blocks(std::uint32_t col, std::uint32_t count, const Visit& visit) const {
    const std::uint32_t width = op_.conversion == Conversion::make_scale ? 1 : op_.grid.block_cols;
    std::uint64_t index = first_scale_ + (col / width);
    for (std::uint32_t at = 0, rest = width - (col % width); at < count; rest = width) {
      const std::uint32_t length = std::min(rest, count - at);
      visit(index++, at, length);
      at += length;
    }
  }

  void load_quantizing_scales(DType type, std::uint32_t col, std::uint32_t count) {
    for_blocks(col, count, [&](std::uint64_t index, std::uint32_t at, std::uint32_t length) {
      const auto peak = op_.scales != nullptr ? code_at<std::uint32_t>(op_.scales, index) : row_peak_;
      std::fill_n(&scales_[at], length, scale_for_peak(peak, type));
    });
  }

  void convert(const std::byte* in, std::uint32_t col, std::uint32_t count, std::byte* out) {
    switch (op_.conversion) {
      case Conversion::none: std::memcpy(out, in, count * to_size_); break;
      case Conversion::general_cast:
        for (std::uint32_t i = 0; i < count; ++i) {
          std::uint64_t code = 0;
          std::memcpy(&code, in + (i * from_size_), from_size_);
          code = cast_code(op_.from, op_.to, code);
          std::memcpy(out + (i * to_size_), &code, to_size_);
        }
        break;
      case Conversion::to_fnuz: relabel_as_fnuz(in, count, out); break;
      case Conversion::count_nonfinite: classify(in, count); break;
      case Conversion::find_peaks:
        for_blocks(col, count, [&](std::uint64_t index, std::uint32_t at, std::uint32_t length) {
          raise_peak(index, peak_of(op_.from, in + (at * from_size_), length));
        });
        break;
      case Conversion::make_scale:
        load_quantizing_scales(op_.scale_type, col, count);
        encode(DType::f32, scales_.data(), count, out);
        break;
      case Conversion::quantize:
        load_quantizing_scales(op_.to, col, count);
        decode(op_.from, in, count, values_.data());
        quantize(op_.to, values_.data(), scales_.data(), count, work_, out, tally_);
        break;
      default: scale_and_cast(in, col, count, out);
    }
  }

  void scale_and_cast(const std::byte* in, std::uint32_t col, std::uint32_t count, std::byte* out) {
    decode(op_.from, in, count, values_.data());
    if (op_.conversion == Conversion::double_scale) std::fill_n(scales_.begin(), count, 2.0F);
    if (op_.conversion == Conversion::dequantize) {
      for_blocks(col, count, [&](std::uint64_t index, std::uint32_t at, std::uint32_t length) {
        decode(op_.scale_type, op_.scales + (index * bits_of(op_.scale_type) / 8), 1, &scales_[at]);
        std::fill_n(&scales_[at], length, float{scales_[at]});
      });
    }
    if (op_.conversion != Conversion::cast) multiply(values_.data(), scales_.data(), count);
    encode(op_.to, values_.data(), count, out);
    if (count_nonfinite(op_.to, out, count) == 0) return;
    for (std::uint32_t i = 0; i < count; ++i) {
      const bool was_finite =
          count_nonfinite(op_.from, in + (i * from_size_), 1) == 0 && is_finite(scales_[i]);
      if (was_finite) tally_.overflows += count_nonfinite(op_.to, out + (i * to_size_), 1);
    }
  }

  void raise_peak(std::uint64_t index, std::uint32_t peak) const {
    const std::atomic_ref shared(reinterpret_cast<std::uint32_t*>(op_.scales)[index]);
    for (std::uint32_t seen = shared; seen < peak && !shared.compare_exchange_weak(seen, peak);) continue;
  }

  void classify(const std::byte* in, std::uint32_t count) {
    const unsigned nonfinite = count_nonfinite(op_.from, in, count);
    if (nonfinite == 0) return;
    decode(op_.from, in, count, values_.data());
    const auto nans =
        std::count_if(values_.begin(), values_.begin() + count, [](float x) { return is_nan(x); });
    tally_.nans += nans;
    tally_.infinities += nonfinite - nans;
  }

  const Op& op_;
  std::size_t from_size_ = bits_of(op_.from) / 8;
  std::size_t to_size_ = bits_of(op_.to) / 8;
  std::uint32_t row_peak_ = 0;
  std::uint64_t first_scale_ = 0;
  Tally tally_{};
  Floats values_{};
  Floats scales_{};
  Floats work_{};
  std::array<std::byte, run_length * sizeof(double)> column_{};
};

}  // namespace

void run_on_host(const Op& op) {
  if (op.is_byte_copy()) {
    for (std::uint64_t row = 0; row < op.rows; ++row) {
      std::memcpy(op.dst + (row * op.dst_pitch), op.src + (row * op.src_pitch), op.cols);
    }
  } else if (op.conversion == Conversion::zero) {
    for (std::uint64_t row = 0; row < op.rows; ++row) std::memset(op.dst + (row * op.dst_pitch), 0, op.cols);
  } else {
    HostConversion(op).run();
  }
}

}  // namespace fst
