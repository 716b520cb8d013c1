#include "pipeline/job.hpp"

#include <algorithm>

namespace fst {
namespace {

/// The type whose NaNs and infinities a tensor of this type can hold.
std::optional<DType> floating_type(DType type) {
  if (type == DType::c64) return DType::f32;
  const bool fp8 = type >= DType::f8_e5m2 && type <= DType::f8_e5m2fnuz;
  if (fp8 || type == DType::f16 || type == DType::bf16 || type == DType::f32 || type == DType::f64)
    return type;
  return std::nullopt;
}

}  // namespace

void Inspection::add(std::uint32_t output, const Extent& unpadded, const std::byte* data, std::uint64_t pitch,
                     bool checksum) {
  const Output& tensor = job_.layout.outputs[output];
  Tally* tally = job_.tally_of(output);
  if (unpadded.bytes() == 0) return;
  if (job_.settings.checksums && checksum) {
    regions_.push_back(region_of(tensor, unpadded, data, pitch));
    regions_.back().sum = &tally->crc;
  }
  if (!job_.settings.check_finite) return;
  const auto rects = job_.layout.rects_of(tensor);
  const bool quantized = !rects.empty() && rects.front().conversion == Conversion::quantize;
  if (const auto type = floating_type(tensor.dtype); type && !quantized) {
    append_spanning(counts_,
                    {.src = data, .conversion = Conversion::count_nonfinite, .from = *type, .tally = tally},
                    unpadded.rows, unpadded.row_bytes / element_bytes(*type), pitch);
  }
}

void Inspection::add_input_of(const Op& op) {
  if (!job_.settings.check_finite || op.conversion != Conversion::quantize) return;
  append_spanning(
      counts_, {.src = op.src, .conversion = Conversion::count_nonfinite, .from = op.from, .tally = op.tally},
      op.rows, op.cols, op.src_pitch);
}

void Inspection::submit(Queue& queue) {
  if (!regions_.empty()) queue.checksum(regions_);
  if (!counts_.empty()) queue.run(counts_);
  regions_.clear();
  counts_.clear();
}

}  // namespace fst
