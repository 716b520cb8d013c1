#include "bench/packing_survey.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numbers>
#include <random>

#include "ops/crc.hpp"
#include "ops/numerics.hpp"
#include "ops/packing.hpp"
#include "sys/fail.hpp"
#include "sys/parallel.hpp"
#include "sys/stopwatch.hpp"

namespace fst::bench {
namespace {

constexpr std::uint64_t most_samples = 128;

struct FrameSample {
  const SourceTensor* tensor = nullptr;  ///< one of those that it holds bytes of
  Range range;                           ///< in the file
  std::vector<std::byte> data;
  std::vector<std::byte> packed;
  Packing packing = Packing::plain;
};

/// One frame from each of equal stretches of the data, so that every byte is as likely to be chosen.
std::vector<FrameSample> choose_frames(const Catalog& catalog, std::uint64_t data_bytes) {
  std::vector<std::uint64_t> ends(catalog.files.size());
  for (const SourceTensor& tensor : catalog.tensors)
    ends[tensor.file] = std::max(ends[tensor.file], tensor.offset + tensor.bytes);
  std::vector<FrameSample> samples(std::min(most_samples, divide_up(data_bytes, frame_bytes)));
  const std::uint64_t stretch = data_bytes / samples.size();
  auto tensor = catalog.tensors.begin();
  std::uint64_t before = 0;
  for (std::size_t i = 0; i < samples.size(); ++i) {
    // The same place in each stretch could meet the same tensor in each layer.
    const double place = std::fmod(static_cast<double>(i) * std::numbers::phi, 1);
    const auto at = (i * stretch) + static_cast<std::uint64_t>(place * static_cast<double>(stretch));
    while (at >= before + tensor->bytes) before += (tensor++)->bytes;
    const std::uint64_t first = catalog.files[tensor->file].data_offset;
    const std::uint64_t begin = first + round_down(tensor->offset + (at - before) - first, frame_bytes);
    samples[i] = {&*tensor, {begin, std::min(begin + frame_bytes, ends[tensor->file])}};
  }
  return samples;
}

/// A frame of values that are spread as trained weights nearly are.
std::vector<std::byte> bell_curve_frame(DType dtype) {
  // FP8 is scaled so that a block's largest value, at about four deviations, is the largest that it can hold.
  const float limit = quantized_limit(DType::f8_e4m3);
  std::normal_distribution<float> weight(0, dtype == DType::f8_e4m3 ? limit / 4 : 0.02F);
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run should give the same figure
  std::vector<std::byte> frame(frame_bytes);
  with_encoder(dtype, [&]<class Format>(Format) {
    for (std::size_t at = 0; at < frame.size(); at += sizeof(typename Format::Bits)) {
      const auto code = Format::encode(std::clamp(weight(random), -limit, limit));
      std::memcpy(&frame[at], &code, sizeof code);
    }
  });
  return frame;
}

void fill_with_bell_curves(std::span<FrameSample> samples) {
  std::map<DType, std::vector<std::byte>> by_type;
  for (FrameSample& sample : samples) {
    std::vector<std::byte>& frame = by_type[sample.tensor->dtype];
    if (frame.empty()) frame = bell_curve_frame(sample.tensor->dtype);
    sample.data = frame;
  }
}

void read_samples(const Catalog& catalog, std::span<FrameSample> samples, const std::function<void()>& poll) {
  constexpr unsigned threads = 8;  // each read may be a request over a network
  const auto read = [&](std::size_t i, const std::stop_token&) {
    FrameSample& sample = samples[i];
    sample.data.resize(round_up(sample.range.size(), group_bytes));
    catalog.open_data(sample.tensor->file)
        ->read(sample.range.begin, std::span(sample.data).first(sample.range.size()));
  };
  parallel_for(samples.size(), threads, read, poll);
}

/// With the checksum that a load takes of each frame. The best of a few passes, since each is brief.
double unpacking_rate(std::span<const FrameSample> samples) {
  constexpr int passes = 3;
  std::vector<std::byte> buffer(frame_bytes);
  double best = 0;
  for (int pass = 0; pass < passes; ++pass) {
    const Stopwatch clock;
    std::uint64_t bytes = 0;
    for (const FrameSample& sample : samples) {
      const auto unpacked = std::span(buffer).first(sample.data.size());
      if (!unpack_frame(sample.packing, sample.packed, unpacked))
        fail(Failure::integrity, "A frame that was just packed does not unpack. Suspect the memory.");
      static_cast<void>(crc_extend(0, unpacked));
      bytes += unpacked.size();
    }
    best = std::max(best, static_cast<double>(bytes) / 1e9 / clock.seconds());
  }
  return best;
}

}  // namespace

std::optional<PackingSurvey> survey_packing(const Catalog& catalog, bool is_synthetic,
                                            const std::function<void()>& poll) {
  PackingSurvey survey{.is_packed = !catalog.packed.empty()};
  for (const SourceTensor& tensor : catalog.tensors) survey.unpacked_bytes += tensor.bytes;
  if (survey.unpacked_bytes == 0) return std::nullopt;
  if (survey.is_packed) {
    std::uint64_t stored = 0;
    for (const SourceFile& file : catalog.files) stored += file.identity.size - file.data_offset;
    survey.ratio = static_cast<double>(stored) / static_cast<double>(survey.unpacked_bytes);
    return survey;
  }
  std::vector<FrameSample> samples = choose_frames(catalog, survey.unpacked_bytes);
  is_synthetic ? fill_with_bell_curves(samples) : read_samples(catalog, samples, poll);
  double ratios = 0;
  for (FrameSample& sample : samples) {
    sample.packed.resize(sample.data.size());
    const PackedFrame frame = pack_frame(sample.data, sample.packed);
    sample.packed.resize(frame.bytes);
    sample.packing = frame.packing;
    survey.sampled_bytes += sample.data.size();
    ratios += static_cast<double>(frame.bytes) / static_cast<double>(sample.data.size());
  }
  survey.ratio = ratios / static_cast<double>(samples.size());
  survey.unpack_gb_per_s = unpacking_rate(samples);
  return survey;
}

}  // namespace fst::bench
