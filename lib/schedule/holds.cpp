#include "schedule/holds.hpp"

#include <algorithm>
#include <deque>

#include "schedule/geometry.hpp"

namespace fst {
namespace {

std::uint64_t held_bytes(const SourceTensor& source) { return round_up(source.bytes, tensor_alignment); }

class HoldRing {
 public:
  HoldRing(const Catalog& catalog, const ScheduleLimits& limits, Schedule& schedule)
      : catalog_(catalog), limits_(limits), schedule_(schedule), base_(schedule.scratch_bytes) {
    std::uint64_t largest = 0;
    std::uint64_t total = 0;
    for (const std::uint32_t source : schedule.sources) {
      if (!is_weight(source)) continue;
      largest = std::max(largest, held_bytes(catalog.tensors[source]));
      total += held_bytes(catalog.tensors[source]);
    }
    size_ = std::min(total, largest + round_down(limits.hold_slack_bytes, tensor_alignment));
    schedule.scratch_bytes += size_;
  }

  std::vector<Step> arrange(const std::vector<Step>& reads) {
    for (Step read : reads) {
      // A held weight starts a step, so it is the first source of every step that reads it.
      const bool fills_hold = is_weight(schedule_.sources[read.first_source]);
      if (fills_hold && (weights_.empty() || weights_.back().position != read.first_source))
        admit(read.first_source);
      if (fills_hold) read.after = std::max(read.after, place_is_free_after_);
      steps_.push_back(read);
      bytes_read_ += read.bytes();
      if (fills_hold) {
        weights_.back().read_after = count();
        weights_.back().bytes_read_then = bytes_read_;
      }
      // Converting a weight only when its reads have probably landed keeps threads from waiting.
      const std::uint64_t lag = limits_.hold_slack_bytes / 4;
      while (converted_ < weights_.size() && weights_[converted_].bytes_read_then + lag < bytes_read_)
        convert_next();
    }
    while (converted_ < weights_.size()) convert_next();
    return std::move(steps_);
  }

 private:
  struct Weight {
    std::uint32_t position;  ///< in Schedule::sources
    std::uint64_t ring_end;  ///< counting every lap
    std::uint64_t bytes;
    std::uint64_t bytes_read_then = 0;
    std::uint32_t read_after = 0;
    std::uint32_t converted_after = 0;
  };

  [[nodiscard]] bool is_weight(std::uint32_t source) const {
    return schedule_.hold(source) != nullptr && schedule_.hold(source)->for_peaks;
  }
  [[nodiscard]] std::uint32_t count() const { return static_cast<std::uint32_t>(steps_.size()); }

  void admit(std::uint32_t position) {
    const std::uint32_t source = schedule_.sources[position];
    const std::uint64_t bytes = held_bytes(catalog_.tensors[source]);
    std::uint64_t start = weights_.empty() ? 0 : weights_.back().ring_end;
    if ((start % size_) + bytes > size_) start = round_up(start, size_);
    for (; evicted_ < weights_.size(); ++evicted_) {
      const Weight& old = weights_[evicted_];
      if (old.ring_end - old.bytes + size_ >= start + bytes) break;
      if (converted_ == evicted_) convert_next();
      place_is_free_after_ = old.converted_after;
    }
    schedule_.holds[schedule_.hold_of[source]].offset = base_ + (start % size_);
    weights_.push_back({position, start + bytes, bytes});
  }

  void convert_next() {
    Weight& weight = weights_[converted_++];
    const SourceTensor& source = catalog_.tensors[schedule_.sources[weight.position]];
    const std::uint64_t window = limits_.hold_window_bytes;
    for (std::uint64_t at = 0; at < source.bytes; at += window) {
      steps_.push_back({source.file, source.offset + at, source.offset + std::min(source.bytes, at + window),
                        weight.position, 1, weight.read_after, true, true});
    }
    weight.converted_after = count();
  }

  const Catalog& catalog_;
  const ScheduleLimits& limits_;
  Schedule& schedule_;
  std::uint64_t base_;
  std::uint64_t size_ = 0;
  std::vector<Step> steps_;
  std::deque<Weight> weights_;
  std::size_t converted_ = 0;
  std::size_t evicted_ = 0;
  std::uint32_t place_is_free_after_ = 0;
  std::uint64_t bytes_read_ = 0;
};

}  // namespace

void choose_holds(const Catalog& catalog, const Layout& layout, Schedule& schedule) {
  schedule.hold_of.assign(catalog.tensors.size(), not_held);
  std::uint64_t scale_bytes = 0;
  for (const Part& part : layout.parts) {
    const bool for_peaks = needs_peaks(part) && !takes_row_peaks(part, catalog.tensors[part.source]);
    if (!for_peaks && part.conversion != Conversion::dequantize) continue;
    const std::uint32_t index = for_peaks ? part.source : part.scale_source;
    if (schedule.hold_of[index] == not_held) {
      const SourceTensor& source = catalog.tensors[index];
      schedule.hold_of[index] = static_cast<std::uint32_t>(schedule.holds.size());
      schedule.holds.push_back({scale_bytes, schedule.peaks_bytes, 0, for_peaks});
      if (for_peaks) {
        const auto cols = static_cast<std::uint32_t>(last_dimension(source.shape));
        const auto last_row = static_cast<std::uint32_t>((element_count(source.shape) / cols) - 1);
        schedule.peaks_bytes +=
            (part.grid.scale_row(last_row) + 1ULL) * part.grid.scale_cols(cols) * sizeof(float);
      } else {
        scale_bytes += round_up(source.bytes, sizeof(float));
      }
    }
    schedule.holds[schedule.hold_of[index]].devices |= 1ULL << schedule.spots[part.output].device;
  }
  schedule.peaks_bytes = round_up(schedule.peaks_bytes, tensor_alignment);
  for (Hold& hold : schedule.holds) hold.offset += schedule.peaks_bytes;
  schedule.scratch_bytes = schedule.peaks_bytes + round_up(scale_bytes, tensor_alignment);
}

void add_hold_steps(const Catalog& catalog, const ScheduleLimits& limits, Schedule& schedule) {
  schedule.steps = HoldRing(catalog, limits, schedule).arrange(schedule.steps);
}

}  // namespace fst
