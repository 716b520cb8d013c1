#include "schedule/schedule.hpp"

#include <algorithm>
#include <numeric>

#include "schedule/geometry.hpp"
#include "schedule/holds.hpp"
#include "sys/reserve.hpp"

namespace fst {
namespace {

/// Narrower rows share steps, whose readers skip the gaps: a step a row would mean a copy a row.
constexpr std::uint64_t narrowest_row_with_own_steps = 256 * KiB;

void place_outputs(const Layout& layout, unsigned device_count, Schedule& schedule) {
  schedule.arena_bytes.resize(layout.ranks.size());
  schedule.tally_counts.resize(device_count);
  for (unsigned i = 0; i < layout.ranks.size(); ++i) schedule.device_of_arena.push_back(i % device_count);
  reserve_large(schedule.spots, layout.outputs.size());
  std::uint16_t arena = 0;
  for (const Output& output : layout.outputs) {
    while (layout.ranks[arena] != output.rank) ++arena;
    const unsigned device = schedule.device_of_arena[arena];
    const bool copied = std::ranges::all_of(layout.parts_of(output), [](const Part& part) {
      return part.conversion == Conversion::none && !part.transposed;
    });
    schedule.spots.push_back({schedule.arena_bytes[arena], schedule.tally_counts[device]++, arena,
                              static_cast<std::uint8_t>(device), copied});
    schedule.arena_bytes[arena] += round_up(memory_bytes(output), tensor_alignment);
  }
}

void index_parts(const Catalog& catalog, const Layout& layout, Schedule& schedule) {
  std::vector<std::uint32_t>& begin = schedule.parts_begin;
  begin.resize(catalog.tensors.size() + 2);
  for (const Part& part : layout.parts) ++begin[part.source + 2];
  std::partial_sum(begin.begin(), begin.end(), begin.begin());
  schedule.parts.resize(layout.parts.size());
  for (std::uint32_t i = 0; i < layout.parts.size(); ++i)
    schedule.parts[begin[layout.parts[i].source + 1]++] = i;
  begin.pop_back();
}

/// Turns the needed ranges of sources, given in file order, into steps.
class WindowCutter {
 public:
  WindowCutter(const Catalog& catalog, const Layout& layout, const ScheduleLimits& limits, Schedule& schedule)
      : catalog_(catalog), layout_(layout), limits_(limits), schedule_(schedule) {}

  /// No later source joins the steps so far.
  void break_here() { may_extend_ = false; }

  void add(std::uint32_t index) {
    const SourceTensor& source = catalog_.tensors[index];
    std::uint64_t unit = element_bytes(source.dtype);
    ranges_.clear();
    converts_ = schedule_.hold(index) != nullptr;
    const bool to_be_checked = source.stored_crc && !schedule_.parts_from(index).empty();
    if (schedule_.hold(index) != nullptr || to_be_checked) {
      ranges_.emplace_back(source.offset, source.offset + source.bytes);
    }
    for (const std::uint32_t part_index : schedule_.parts_from(index)) {
      const Part& part = layout_.parts[part_index];
      const Extent extent = source_extent(part, source);
      converts_ = converts_ || !schedule_.spots[part.output].copied;
      if (takes_row_peaks(part, source)) unit = extent.row_bytes;
      if (extent.contiguous() || extent.row_bytes < narrowest_row_with_own_steps ||
          extent.pitch - extent.row_bytes < smallest_gap_skipped) {
        ranges_.emplace_back(extent.offset, extent.end());
        continue;
      }
      for (std::uint64_t at = extent.offset; at < extent.end(); at += extent.pitch) {
        ranges_.emplace_back(at, at + extent.row_bytes);
      }
    }
    if (ranges_.empty()) return;
    held_in_step_ += bytes_in_ring(schedule_.hold(index), source);
    if (held_in_step_ > held_bytes_a_step(limits_)) break_here();
    std::ranges::sort(ranges_);
    schedule_.sources.push_back(index);
    std::uint64_t covered = 0;
    for (const auto& [begin, end] : ranges_) {
      if (end > covered) cover(source, unit, std::max(begin, covered), end);
      covered = std::max(covered, end);
    }
  }

 private:
  void cover(const SourceTensor& source, std::uint64_t unit, std::uint64_t begin, std::uint64_t end) {
    std::vector<Step>& steps = schedule_.steps;
    const auto position = static_cast<std::uint32_t>(schedule_.sources.size() - 1);
    while (begin < end) {
      const bool extends = may_extend_ && steps.back().file == source.file &&
                           begin < steps.back().end + smallest_gap_skipped && begin + unit <= limit_;
      if (!extends) {
        steps.push_back({.file = source.file, .begin = begin, .first_source = position});
        // A window that starts just short of a block's end would otherwise be a block too small.
        limit_ = std::max(round_down(begin + unit - 1, read_alignment) + limits_.window_bytes, begin + unit);
        may_extend_ = true;
        held_in_step_ = 0;
      }
      begin = std::min(end, source.offset + round_down(limit_ - source.offset, unit));
      steps.back().end = begin;
      steps.back().converts = steps.back().converts || converts_;
      steps.back().source_count = position + 1 - steps.back().first_source;
    }
  }

  const Catalog& catalog_;
  const Layout& layout_;
  const ScheduleLimits& limits_;
  Schedule& schedule_;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges_;
  std::uint64_t limit_ = 0;
  std::uint64_t held_in_step_ = 0;
  bool may_extend_ = false;
  bool converts_ = false;
};

void cut_windows(const Catalog& catalog, const Layout& layout, const ScheduleLimits& limits,
                 Schedule& schedule) {
  WindowCutter cutter(catalog, layout, limits, schedule);
  const auto add_after_all_so_far = [&](const std::vector<std::uint32_t>& sources) {
    const auto so_far = static_cast<std::uint32_t>(schedule.steps.size());
    cutter.break_here();
    for (const std::uint32_t source : sources) cutter.add(source);
    for (Step& step : std::span(schedule.steps).subspan(so_far)) step.after = so_far;
  };
  std::uint32_t next = 0;
  for (const std::uint32_t end : schedule.round_ends) {
    std::vector<std::uint32_t> scales;
    std::vector<std::uint32_t> rest;
    for (; next < end; ++next) {
      if (schedule.hold(next) == nullptr || schedule.hold(next)->for_peaks) rest.push_back(next);
      const auto parts = schedule.parts_from(next);
      if (!parts.empty() && layout.parts[parts.front()].conversion == Conversion::dequantize)
        scales.push_back(layout.parts[parts.front()].scale_source);
    }
    // Scales can lie anywhere in a checkpoint, so they go first and the rest of the round waits for them.
    std::ranges::sort(scales);
    add_after_all_so_far(scales);
    add_after_all_so_far(rest);
  }
}

/// Works on several stretches of the checkpoint at once. Where only some of it is cached, the disk is then
/// busy while the rest is copied, and no one needs to know beforehand which is which.
void interleave(std::vector<Step>& steps) {
  constexpr std::size_t stretches = 7;
  constexpr std::size_t turn = 4;
  const std::size_t length = round_up(divide_up(steps.size(), stretches), turn);
  std::vector<Step> mixed;
  mixed.reserve(steps.size());
  for (std::size_t along = 0; along < length; along += turn) {
    for (std::size_t at = along; at < steps.size(); at += length) {
      const auto group = std::span(steps).subspan(at, std::min(turn, steps.size() - at));
      mixed.insert(mixed.end(), group.begin(), group.end());
    }
  }
  steps = std::move(mixed);
}

void measure(const Catalog& catalog, const Layout& layout, Schedule& schedule) {
  std::uint64_t largest_window = 0;
  for (const Step& step : schedule.steps) {
    largest_window = std::max(largest_window, step.bytes());
    if (step.from_hold) continue;
    schedule.bytes_to_read += step.bytes();
    schedule.largest_read = std::max(
        schedule.largest_read, round_up(step.end, read_alignment) - round_down(step.begin, read_alignment));
  }
  schedule.largest_piece = largest_window;
  for (const Part& part : layout.parts) {
    if (part.conversion == Conversion::none) continue;
    const std::uint64_t size = element_bytes(layout.outputs[part.output].dtype);
    const std::uint64_t elements = part.conversion == Conversion::make_scale
                                       ? part.rows * part.cols
                                       : largest_window / element_bytes(catalog.tensors[part.source].dtype);
    schedule.largest_piece = std::max(schedule.largest_piece, elements * size);
  }
}

}  // namespace

Schedule make_schedule(const Catalog& catalog, const Layout& layout, unsigned device_count,
                       const ScheduleLimits& limits) {
  Schedule schedule;
  place_outputs(layout, device_count, schedule);
  index_parts(catalog, layout, schedule);
  choose_holds(catalog, layout, limits, schedule);
  cut_windows(catalog, layout, limits, schedule);
  if (!schedule.holds.empty()) {
    add_hold_steps(catalog, limits, schedule);
  } else {
    interleave(schedule.steps);
  }
  measure(catalog, layout, schedule);
  return schedule;
}

std::optional<std::uint32_t> whole_copy_of(const Layout& layout, const Schedule& schedule,
                                           const SourceTensor& source, std::uint32_t index) {
  for (const std::uint32_t part_index : schedule.parts_from(index)) {
    const Part& part = layout.parts[part_index];
    const bool whole = bytes_of(source.dtype, part.rows * part.cols) == source.bytes &&
                       layout.outputs[part.output].bytes == source.bytes;
    if (whole && schedule.spots[part.output].copied) return part.output;
  }
  return std::nullopt;
}

std::vector<std::uint32_t> steps_to_complete(const Layout& layout, const Schedule& schedule) {
  std::vector<std::uint32_t> by_source(schedule.hold_of.size());
  for (std::uint32_t i = 0; i < schedule.steps.size(); ++i) {
    for (const std::uint32_t source : schedule.sources_of(schedule.steps[i])) by_source[source] = i + 1;
  }
  std::vector<std::uint32_t> by_output(layout.outputs.size());
  for (const Part& part : layout.parts) {
    by_output[part.output] = std::max(by_output[part.output], by_source[part.source]);
  }
  return by_output;
}

}  // namespace fst
