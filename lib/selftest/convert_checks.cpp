// Casts, FP8 and quantisation.
#include <cstring>
#include <functional>

#include "selftest/conformance.hpp"
#include "selftest/number_oracle.hpp"

namespace fst::selftest {
namespace {

std::size_t size_of(DType type) { return bits_of(type) / 8; }

double element(DType type, const Bytes& bytes, std::size_t index) {
  std::uint64_t code = 0;
  std::memcpy(&code, &bytes.at(index * size_of(type)), size_of(type));
  return value_of(type, code);
}

/// A matrix 256 by 256: every code of a narrow type, or random bits of a wide one, in a shuffled order.
constexpr std::uint32_t side = 256;
Bytes every_code(Rig& rig, DType type) {
  Bytes bytes = rig.random_bytes(size_of(type) * side * side);
  for (std::uint32_t i = 0; i < side * side && size_of(type) <= 2; ++i) {
    const std::uint32_t code = i * 40'503;
    std::memcpy(&bytes[i * size_of(type)], &code, size_of(type));
  }
  return bytes;
}

/// Runs `op` on its rectangle of an unaligned copy of `source`, and compares each result with wanted(row,
/// col).
Tally check_op(Rig& rig, Op op, const Bytes& source,
               const std::function<double(std::size_t, std::size_t)>& wanted) {
  const std::size_t count = std::size_t{op.rows} * op.cols;
  op.matrix_cols = side;
  op.src_pitch = side * size_of(op.from);
  op.src = rig.put(source, rig.below(2)) + (op.first_row * op.src_pitch) + (op.first_col * size_of(op.from));
  op.dst = rig.put(Bytes(count * size_of(op.to)));
  op.dst_pitch = (op.transposed ? op.rows : op.cols) * size_of(op.to);
  op.tally = rig.put(std::vector<Tally>(1));
  rig.queue->run(std::vector{op});
  const Bytes got = rig.get(op.dst, count * size_of(op.to));
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t r = op.transposed ? i % op.rows : i / op.cols;
    const std::size_t c = op.transposed ? i / op.rows : i % op.cols;
    const double right = wanted(op.first_row + r, op.first_col + c);
    const double result = element(op.to, got, i);
    if (!same_value(result, right))
      fail(Failure::integrity, "the value at row {}, column {} is {}, not {}", r, c, result, right);
  }
  return rig.get(op.tally, 1)[0];
}

Op whole_matrix(Conversion conversion, DType from, DType to) {
  return {.rows = side, .cols = side, .conversion = conversion, .from = from, .to = to};
}

std::string describe_blocks(const ScaleGrid& grid) {
  return fmt::format("blocks of {} by {}", grid.block_rows, grid.block_cols);
}

void check_cast(Rig& rig, DType from, DType to) {
  rig.context = fmt::format("{} to {}", name_of(from), name_of(to));
  const Bytes source = every_code(rig, from);
  Op op = whole_matrix(Conversion::cast, from, to);
  op.transposed = from == to;
  unsigned long long overflows = 0;
  const Tally tally = check_op(rig, op, source, [&](std::size_t r, std::size_t c) {
    const double value = element(from, source, (r * side) + c);
    const double rounded = rounded_to(to, static_cast<float>(value));
    overflows += std::isfinite(value) && std::isinf(rounded) ? 1 : 0;
    return rounded;
  });
  expect_equal("the count of overflows", tally.overflows, overflows);
}

void check_casts(Rig& rig) {
  for (const DType from : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    for (const DType to : {DType::f32, DType::f16, DType::bf16}) check_cast(rig, from, to);
  }
}

void check_fnuz(Rig& rig) {
  rig.context = "F8_E4M3 to F8_E4M3FNUZ";
  const Bytes weights = every_code(rig, DType::f8_e4m3);
  check_op(rig, whole_matrix(Conversion::to_fnuz, DType::f8_e4m3, DType::f8_e4m3fnuz), weights,
           [&](std::size_t r, std::size_t c) {
             return (element(DType::f8_e4m3, weights, (r * side) + c) / 2) + 0.0;
           });
  for (const DType type : {DType::f32, DType::bf16, DType::f16, DType::f8_e8m0}) {
    rig.context = fmt::format("{} scales", name_of(type));
    const Bytes scales = every_code(rig, type);
    check_op(rig, whole_matrix(Conversion::double_scale, type, type), scales,
             [&](std::size_t r, std::size_t c) {
               const float doubled = 2 * static_cast<float>(element(type, scales, (r * side) + c));
               if (type == DType::f8_e8m0) return std::isinf(doubled) ? double{NAN} : double{doubled};
               return rounded_to(type, doubled);
             });
  }
}

void check_dequantize(Rig& rig, DType from, DType to, DType scale_type, const ScaleGrid& grid) {
  rig.context = fmt::format("{} to {}, {} scales for {}", name_of(from), name_of(to), name_of(scale_type),
                            describe_blocks(grid));
  const Bytes source = every_code(rig, from);
  const Bytes scales = rig.random_bytes(side * size_of(scale_type));
  const Op op{.rows = 200,
              .cols = 150,
              .conversion = Conversion::dequantize,
              .from = from,
              .to = to,
              .scale_type = scale_type,
              .scales = rig.put(scales),
              .grid = grid,
              .first_row = 50,
              .first_col = 99};
  check_op(rig, op, source, [&](std::size_t r, std::size_t c) {
    const std::size_t index = op.grid.block_cols == 100 ? (((r / 64 * 2) + (r % 64 / 48)) * 3) + (c / 100)
                                                        : (op.grid.block_cols == 1 ? c : r);
    return rounded_to(op.to, static_cast<float>(element(from, source, (r * side) + c)) *
                                 static_cast<float>(element(op.scale_type, scales, index)));
  });
}

void check_dequantizing(Rig& rig) {
  for (const DType from :
       {DType::f8_e4m3, DType::f8_e4m3fnuz, DType::f8_e5m2, DType::f8_e5m2fnuz, DType::i8}) {
    check_dequantize(rig, from, DType::bf16, DType::f32, {64, 48, 100});
    check_dequantize(rig, from, DType::f16, DType::bf16, {side, 1, side});
    check_dequantize(rig, from, DType::f32, DType::f8_e8m0, {side, side, 1});
  }
}

void expect_near(const char* what, double got, double wanted) {
  expect(std::abs((got / wanted) - 1) < 1e-3, "{} is {}, not {}", what, got, wanted);
}

void check_quantize(Rig& rig, DType to, float limit, const ScaleGrid& grid) {
  rig.context = fmt::format("F32 to {} in {}", name_of(to), describe_blocks(grid));
  std::vector<float> values(std::size_t{side} * side);
  for (float& value : values)
    value = std::ldexp(static_cast<float>(rig.below(2001)) - 1000, -static_cast<int>(rig.below(12)));
  std::fill_n(&values[std::size_t{60} * side], side, 0.0F);
  values[(70 * side) + 100] = NAN;
  values[(71 * side) + 100] = -INFINITY;
  const auto bytes = std::as_bytes(std::span(values));
  const Bytes source(bytes.begin(), bytes.end());

  const auto block_of = [&](std::size_t r, std::size_t c) {
    return (r / grid.block_rows) + (c / grid.block_cols);
  };
  std::vector<float> scales(side);
  for (std::size_t i = 0; i < values.size(); ++i) {
    float& peak = scales[block_of(i / side, i % side)];
    if (std::isfinite(values[i])) peak = std::max(peak, std::abs(values[i]));
  }
  for (float& scale : scales) scale = scale == 0 ? 1 : scale / limit;

  Op op{.rows = 200,
        .cols = 150,
        .conversion = Conversion::quantize,
        .from = DType::f32,
        .to = to,
        .scale_type = to,
        .grid = grid,
        .first_row = 50,
        .first_col = 99};
  if (grid.block_rows > 1) {
    op.scales = rig.put(Bytes(side * sizeof(float)));
    rig.queue->run(std::vector{Op{.src = rig.put(source),
                                  .src_pitch = side * sizeof(float),
                                  .rows = side,
                                  .cols = side,
                                  .conversion = Conversion::find_peaks,
                                  .from = DType::f32,
                                  .scales = op.scales,
                                  .grid = grid,
                                  .matrix_cols = side}});
  }
  double error = 0;
  double norm = 0;
  const Tally tally = check_op(rig, op, source, [&](std::size_t r, std::size_t c) {
    const float value = values[(r * side) + c];
    const float scale = scales[block_of(r, c)];
    const double rounded =
        rounded_to(to, std::isnan(value) ? value : std::clamp(value / scale, -limit, limit));
    if (std::isfinite(value)) error += std::pow((rounded * scale) - value, 2), norm += std::pow(value, 2);
    return rounded;
  });
  expect_near("the squared error", tally.squared_error, error);
  expect_near("the squared norm", tally.squared_norm, norm);

  rig.context = "the scales of " + rig.context;
  op = {.rows = side / grid.block_rows,
        .cols = side / grid.block_cols,
        .conversion = Conversion::make_scale,
        .from = DType::f32,
        .to = DType::f32,
        .scale_type = to,
        .scales = op.scales,
        .grid = grid};
  check_op(rig, op, source, [&](std::size_t r, std::size_t c) { return scales[r + c]; });
}

void check_quantizing(Rig& rig) {
  for (const ScaleGrid& grid :
       {ScaleGrid{side, 1, side}, ScaleGrid{side, side, 1}, ScaleGrid{side, side, side}}) {
    check_quantize(rig, DType::f8_e4m3, 448, grid);
    check_quantize(rig, DType::f8_e4m3fnuz, 240, grid);
    check_quantize(rig, DType::i8, 127, grid);
  }
}

void check_nonfinite_count(Rig& rig, DType type) {
  rig.context = name_of(type);
  const Bytes source = every_code(rig, type);
  Tally wanted{};
  for (std::size_t i = 0; i < std::size_t{side} * side; ++i) {
    wanted.nans += std::isnan(element(type, source, i)) ? 1 : 0;
    wanted.infinities += std::isinf(element(type, source, i)) ? 1 : 0;
  }
  Tally* tally = rig.put(std::vector<Tally>(1));
  rig.queue->run(std::vector{Op{.src = rig.put(source, 1),
                                .rows = 1,
                                .cols = side * side,
                                .conversion = Conversion::count_nonfinite,
                                .from = type,
                                .tally = tally}});
  const Tally got = rig.get(tally, 1)[0];
  expect_equal("the count of NaNs", got.nans, wanted.nans);
  expect_equal("the count of infinities", got.infinities, wanted.infinities);
}

void check_nonfinite_counts(Rig& rig) {
  for (const DType type : {DType::f64, DType::f32, DType::f16, DType::bf16, DType::f8_e4m3, DType::f8_e5m2,
                           DType::f8_e4m3fnuz, DType::f8_e5m2fnuz, DType::f8_e8m0})
    check_nonfinite_count(rig, type);
}

}  // namespace

std::vector<ConformanceCheck> convert_checks() {
  return {
      {"casts round to nearest even, and count what overflows", 10, check_casts},
      {"FNUZ codes are half the E4M3 values, and scales double", 11, check_fnuz},
      {"dequantising finds each scale, in partial blocks and stacked matrices", 12, check_dequantizing},
      {"quantising scales by row, column or tensor, clamps and rounds", 13, check_quantizing},
      {"NaNs and infinities are counted apart", 14, check_nonfinite_counts},
  };
}

}  // namespace fst::selftest
