#include "schedule/scratch.hpp"

#include <algorithm>

#include "schedule/geometry.hpp"

namespace fst {
namespace {

/// Ring positions count every lap, so a byte is overwritten by the one `size_` positions later.
class WeightRing {
 public:
  WeightRing(const Catalog& catalog, const ScheduleLimits& limits, Schedule& schedule)
      : catalog_(catalog), limits_(limits), schedule_(schedule), weights_(schedule.sources.size()) {
    std::uint64_t largest = 0;
    std::uint64_t total = 0;
    for (std::uint32_t i = 0; i < weights_.size(); ++i) {
      largest = std::max(largest, ring_bytes(i));
      total += ring_bytes(i);
    }
    const std::uint64_t slack = std::max(least_scratch_slack(limits), limits.scratch_slack_bytes);
    size_ = std::min(total, largest + round_down(slack, tensor_alignment));
    std::uint64_t start = 0;
    for (std::uint32_t i = 0; i < weights_.size(); start += ring_bytes(i++)) {
      if (ring_bytes(i) == 0) continue;
      if ((start % size_) + ring_bytes(i) > size_) start = round_up(start, size_);
      weights_[i].start = start;
      schedule.scratch_copies[schedule.inputs[schedule.input_of(schedule.sources[i])].scratch_copy].offset =
          schedule.scratch_bytes + (start % size_);
      plan_conversions(i);
    }
    schedule.scratch_bytes += size_;
  }

  std::vector<Window> arrange(const std::vector<Window>& reads) {
    std::uint64_t bytes_read = 0;
    std::size_t overwritten = 0;
    for (Window read : reads) {
      const std::uint64_t reach = reach_of(read);
      while (overwritten < conversions_.size() && conversions_[overwritten].start + size_ < reach) {
        if (overwritten++ == converted_) convert_next();
      }
      if (reach > 0 && overwritten > 0)
        read.after = std::max(read.after, conversions_[overwritten - 1].done_after);
      windows_.push_back(read);
      bytes_read += read.bytes();
      for (Weight& weight : std::span(weights_).subspan(read.first_source, read.source_count)) {
        weight.read_after = static_cast<std::uint32_t>(windows_.size());
        weight.bytes_read_then = bytes_read;
      }
      // One conversion at a time, and only once its reads have probably landed, keeps the bus busy.
      if (converted_ == conversions_.size()) continue;
      const Weight& needed = last_weight(conversions_[converted_].window);
      if (needed.read_after > 0 && needed.bytes_read_then + (limits_.scratch_slack_bytes / 4) < bytes_read)
        convert_next();
    }
    while (converted_ < conversions_.size()) convert_next();
    return std::move(windows_);
  }

 private:
  struct Weight {
    std::uint64_t start = 0;
    std::uint64_t bytes_read_then = 0;
    std::uint32_t read_after = 0;
  };

  struct PlannedWindow {
    Window window;
    std::uint64_t start = 0;
    std::uint32_t done_after = 0;
  };

  // These take positions in Schedule::sources.
  [[nodiscard]] const SourceTensor& source_at(std::uint32_t i) const {
    return catalog_.tensors[schedule_.sources[i]];
  }
  [[nodiscard]] std::uint64_t ring_bytes(std::uint32_t i) const {
    return bytes_in_ring(schedule_.scratch_copy(schedule_.sources[i]), source_at(i));
  }

  [[nodiscard]] const Weight& last_weight(const Window& window) const {
    return weights_[window.first_source + window.source_count - 1];
  }

  /// The ring position up to which a read writes; 0 if it writes nothing there.
  [[nodiscard]] std::uint64_t reach_of(const Window& read) const {
    for (std::uint32_t i = read.first_source + read.source_count; i-- > read.first_source;) {
      if (ring_bytes(i) > 0)
        return weights_[i].start + std::min(source_at(i).bytes, read.end - source_at(i).offset);
    }
    return 0;
  }

  /// Small weights share a window, and large ones take several.
  void plan_conversions(std::uint32_t i) {
    const SourceTensor& source = source_at(i);
    const std::uint64_t most_bytes = limits_.scratch_window_bytes;
    const std::uint64_t end = source.offset + source.bytes;
    if (!conversions_.empty()) {
      auto& [last, start, done_after] = conversions_.back();
      if (last.file == source.file && end - last.begin <= most_bytes &&
          weights_[i].start + source.bytes - start <= most_bytes) {
        last.end = end;
        last.source_count = i + 1 - last.first_source;
        return;
      }
    }
    for (std::uint64_t at = source.offset; at < end; at += most_bytes) {
      conversions_.push_back({{.file = source.file,
                               .begin = at,
                               .end = std::min(end, at + most_bytes),
                               .first_source = i,
                               .source_count = 1,
                               .converts = true,
                               .from_scratch = true},
                              weights_[i].start + (at - source.offset)});
    }
  }

  void convert_next() {
    PlannedWindow& planned = conversions_[converted_++];
    windows_.emplace_back(planned.window).after = last_weight(planned.window).read_after;
    planned.done_after = static_cast<std::uint32_t>(windows_.size());
  }

  const Catalog& catalog_;
  const ScheduleLimits& limits_;
  const Schedule& schedule_;
  std::uint64_t size_ = 0;
  std::vector<Weight> weights_;
  std::vector<PlannedWindow> conversions_;
  std::size_t converted_ = 0;
  std::vector<Window> windows_;
};

}  // namespace

void choose_scratch_copies(const Catalog& catalog, const Layout& layout, const ScheduleLimits& limits,
                           Schedule& schedule) {
  std::uint64_t scale_bytes = 0;
  std::uint64_t most_scale_bytes = 0;
  const std::uint64_t round_bytes = std::max(limits.scratch_slack_bytes, limits.window_bytes);
  for (const std::uint32_t rect_index : schedule.rects) {
    const CopyRect& rect = layout.rects[rect_index];
    const bool for_peaks = needs_peaks(rect) && !takes_row_peaks(rect, catalog.tensors[rect.source]);
    if (!for_peaks && rect.conversion != Conversion::dequantize) continue;
    const std::uint32_t index = for_peaks ? rect.source : rect.scale_source;
    std::uint32_t& copy = schedule.inputs[schedule.input_of(index)].scratch_copy;
    if (copy == no_scratch_copy) {
      const SourceTensor& source = catalog.tensors[index];
      if (!for_peaks && scale_bytes > 0 && scale_bytes + source.bytes > round_bytes) {
        schedule.round_ends.push_back(rect.source);
        scale_bytes = 0;
      }
      copy = static_cast<std::uint32_t>(schedule.scratch_copies.size());
      schedule.scratch_copies.push_back({scale_bytes, schedule.peaks_bytes, 0, for_peaks});
      if (for_peaks) {
        const auto cols = static_cast<std::uint32_t>(last_dimension(source.shape));
        const auto last_row = static_cast<std::uint32_t>((element_count(source.shape) / cols) - 1);
        schedule.peaks_bytes +=
            (rect.grid.scale_row(last_row) + 1ULL) * rect.grid.scale_cols(cols) * sizeof(float);
      } else {
        scale_bytes += round_up(source.bytes, sizeof(float));
        most_scale_bytes = std::max(most_scale_bytes, scale_bytes);
      }
    }
    schedule.scratch_copies[copy].devices |= 1ULL << schedule.routes[rect.output].device;
  }
  schedule.round_ends.push_back(static_cast<std::uint32_t>(catalog.tensors.size()));
  schedule.peaks_bytes = round_up(schedule.peaks_bytes, tensor_alignment);
  for (ScratchCopy& scratch_copy : schedule.scratch_copies) scratch_copy.offset += schedule.peaks_bytes;
  schedule.scratch_bytes = schedule.peaks_bytes + round_up(most_scale_bytes, tensor_alignment);
}

void add_quantizing_windows(const Catalog& catalog, const ScheduleLimits& limits, Schedule& schedule) {
  schedule.windows = WeightRing(catalog, limits, schedule).arrange(schedule.windows);
}

}  // namespace fst
