#include "schedule/schedule.hpp"

#include <algorithm>

#include "schedule/geometry.hpp"
#include "schedule/scratch.hpp"
#include "sys/assert.hpp"
#include "sys/reserve.hpp"

namespace fst {
namespace {

/// Narrower rows share windows, whose readers skip the gaps: a window a row would mean a copy a row.
constexpr std::uint64_t narrowest_row_with_own_windows = 256 * KiB;

/// With more rectangles than this, a window searches an input's for its own and doesn't try them all.
constexpr std::uint32_t most_rects_tried = 256;

void route_outputs(const Layout& layout, unsigned device_count, Schedule& schedule) {
  schedule.tally_counts.resize(device_count);
  reserve_large(schedule.routes, layout.outputs.size());
  std::uint16_t rank_index = 0;
  for (const Output& output : layout.outputs) {
    while (layout.ranks[rank_index] != output.rank) ++rank_index;
    const unsigned device = device_of_rank(rank_index, device_count);
    const bool copied = std::ranges::all_of(layout.rects_of(output), [](const CopyRect& rect) {
      return rect.conversion == Conversion::none && !rect.transposed;
    });
    schedule.routes.push_back(
        {schedule.tally_counts[device]++, rank_index, static_cast<std::uint8_t>(device), copied});
  }
}

void list_inputs(const Layout& layout, Schedule& schedule) {
  // Each key is a source and a rectangle. Scales to dequantise with are inputs that no rectangle comes from.
  constexpr std::uint32_t no_rect = UINT32_MAX;
  std::vector<std::uint64_t> keys;
  reserve_large(keys, layout.rects.size());
  for (std::uint32_t i = 0; i < layout.rects.size(); ++i) {
    const CopyRect& rect = layout.rects[i];
    keys.push_back((std::uint64_t{rect.source} << 32) | i);
    if (rect.conversion == Conversion::dequantize)
      keys.push_back((std::uint64_t{rect.scale_source} << 32) | no_rect);
  }
  if (!std::ranges::is_sorted(keys))
    std::ranges::stable_sort(keys);  // it merges, and each rank's are in order
  schedule.rects.reserve(layout.rects.size());
  for (const std::uint64_t key : keys) {
    const auto source = static_cast<std::uint32_t>(key >> 32);
    if (schedule.inputs.empty() || schedule.inputs.back().source != source)
      schedule.inputs.push_back({source, static_cast<std::uint32_t>(schedule.rects.size())});
    if (static_cast<std::uint32_t>(key) == no_rect) continue;
    schedule.rects.push_back(static_cast<std::uint32_t>(key));
    ++schedule.inputs.back().rect_count;
  }
}

void order_crowded_inputs(const Catalog& catalog, const Layout& layout, Schedule& schedule) {
  for (const Input& input : schedule.inputs) {
    if (input.rect_count <= most_rects_tried) continue;
    const auto extent_of = [&](std::uint32_t rect) {
      return source_extent(layout.rects[rect], catalog.tensors[input.source]);
    };
    const auto rects = std::span(schedule.rects).subspan(input.first_rect, input.rect_count);
    std::ranges::stable_sort(rects, {}, [&](std::uint32_t rect) { return extent_of(rect).offset; });
    schedule.rect_reach.resize(schedule.rects.size());
    std::uint64_t furthest = 0;
    for (std::size_t i = 0; i < rects.size(); ++i) {
      const Extent extent = extent_of(rects[i]);
      furthest = std::max(furthest, extent.end());
      schedule.rect_reach[input.first_rect + i] = {extent.offset, furthest};
    }
  }
}

/// Turns the needed ranges of sources, given in file order, into windows.
class WindowCutter {
 public:
  WindowCutter(const Catalog& catalog, const Layout& layout, const ScheduleLimits& limits, Schedule& schedule)
      : catalog_(catalog), layout_(layout), limits_(limits), schedule_(schedule) {}

  /// No later source joins the windows so far.
  void break_here() { may_extend_ = false; }

  void add(std::uint32_t index) {
    const SourceTensor& source = catalog_.tensors[index];
    std::uint64_t unit = element_bytes(source.dtype);
    ranges_.clear();
    converts_ = schedule_.scratch_copy(index) != nullptr;
    const bool to_be_checked = source.stored_crc && !schedule_.rects_from(index).empty();
    if (schedule_.scratch_copy(index) != nullptr || to_be_checked) {
      ranges_.emplace_back(source.offset, source.offset + source.bytes);
    }
    for (const std::uint32_t rect_index : schedule_.rects_from(index)) {
      const CopyRect& rect = layout_.rects[rect_index];
      const Extent extent = source_extent(rect, source);
      converts_ = converts_ || !schedule_.routes[rect.output].copied;
      unit = std::max(
          unit, takes_row_peaks(rect, source) ? extent.row_bytes : element_bytes(type_read(rect, source)));
      if (extent.contiguous() || extent.row_bytes < narrowest_row_with_own_windows ||
          extent.pitch - extent.row_bytes < smallest_gap_skipped) {
        ranges_.emplace_back(extent.offset, extent.end());
        continue;
      }
      for (std::uint64_t at = extent.offset; at < extent.end(); at += extent.pitch) {
        ranges_.emplace_back(at, at + extent.row_bytes);
      }
    }
    if (ranges_.empty()) return;
    ring_bytes_in_window_ += bytes_in_ring(schedule_.scratch_copy(index), source);
    if (ring_bytes_in_window_ > ring_bytes_per_window(limits_)) break_here();
    std::ranges::sort(ranges_);
    schedule_.sources.push_back(index);
    std::uint64_t covered = 0;
    for (auto [begin, end] : ranges_) {
      // A window must not end inside an element of any type that the source is read as.
      begin = source.offset + round_down(begin - source.offset, unit);
      end = source.offset + std::min(round_up(end - source.offset, unit), source.bytes);
      if (end > covered) cover(source, unit, std::max(begin, covered), end);
      covered = std::max(covered, end);
    }
  }

 private:
  void cover(const SourceTensor& source, std::uint64_t unit, std::uint64_t begin, std::uint64_t end) {
    std::vector<Window>& windows = schedule_.windows;
    const auto position = static_cast<std::uint32_t>(schedule_.sources.size() - 1);
    while (begin < end) {
      const bool extends = may_extend_ && windows.back().file == source.file &&
                           begin < windows.back().end + smallest_gap_skipped && begin + unit <= limit_;
      if (!extends) {
        windows.push_back({.file = source.file, .begin = begin, .first_source = position});
        // A window that starts just short of a block's end would otherwise be a block too small.
        limit_ = std::max(round_down(begin + unit - 1, read_alignment) + limits_.window_bytes, begin + unit);
        may_extend_ = true;
        ring_bytes_in_window_ = 0;
      }
      begin = std::min(end, source.offset + round_down(limit_ - source.offset, unit));
      windows.back().end = begin;
      windows.back().converts = windows.back().converts || converts_;
      windows.back().source_count = position + 1 - windows.back().first_source;
    }
  }

  const Catalog& catalog_;
  const Layout& layout_;
  const ScheduleLimits& limits_;
  Schedule& schedule_;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges_;
  std::uint64_t limit_ = 0;
  std::uint64_t ring_bytes_in_window_ = 0;
  bool may_extend_ = false;
  bool converts_ = false;
};

void cut_windows(const Catalog& catalog, const Layout& layout, const ScheduleLimits& limits,
                 Schedule& schedule) {
  WindowCutter cutter(catalog, layout, limits, schedule);
  const auto add_after_all_so_far = [&](const std::vector<std::uint32_t>& sources) {
    const auto so_far = static_cast<std::uint32_t>(schedule.windows.size());
    cutter.break_here();
    for (const std::uint32_t source : sources) cutter.add(source);
    for (Window& window : std::span(schedule.windows).subspan(so_far)) window.after = so_far;
  };
  auto input = schedule.inputs.begin();
  for (const std::uint32_t end : schedule.round_ends) {
    std::vector<std::uint32_t> scales;
    std::vector<std::uint32_t> rest;
    for (; input != schedule.inputs.end() && input->source < end; ++input) {
      const ScratchCopy* copy = schedule.scratch_copy(input->source);
      if (copy == nullptr || copy->for_peaks) rest.push_back(input->source);
      if (input->rect_count == 0) continue;
      const CopyRect& first = layout.rects[schedule.rects[input->first_rect]];
      if (first.conversion == Conversion::dequantize) scales.push_back(first.scale_source);
    }
    // Scales can lie anywhere in a checkpoint, so they go first and the rest of the round waits for them.
    std::ranges::sort(scales);
    add_after_all_so_far(scales);
    add_after_all_so_far(rest);
  }
}

/// Works on several stretches of the checkpoint at once. Where only some of it is cached, the disk is then
/// busy while the rest is copied, and no one needs to know beforehand which is which.
void interleave(std::vector<Window>& windows) {
  constexpr std::size_t stretches = 7;
  constexpr std::size_t turn = 4;
  const std::size_t length = round_up(divide_up(windows.size(), stretches), turn);
  std::vector<Window> mixed;
  mixed.reserve(windows.size());
  for (std::size_t along = 0; along < length; along += turn) {
    for (std::size_t at = along; at < windows.size(); at += length) {
      const auto group = std::span(windows).subspan(at, std::min(turn, windows.size() - at));
      mixed.insert(mixed.end(), group.begin(), group.end());
    }
  }
  windows = std::move(mixed);
}

void measure(const Catalog& catalog, const Layout& layout, Schedule& schedule) {
  std::uint64_t largest_window = 0;
  for (const Window& window : schedule.windows) {
    largest_window = std::max(largest_window, window.bytes());
    if (window.from_scratch) continue;
    schedule.bytes_to_read += window.bytes();
    schedule.largest_read = std::max(schedule.largest_read, round_up(window.end, read_alignment) -
                                                                round_down(window.begin, read_alignment));
  }
  schedule.largest_piece = largest_window;
  for (const CopyRect& rect : layout.rects) {
    if (rect.conversion == Conversion::none) continue;
    const std::uint64_t size = element_bytes(layout.outputs[rect.output].dtype);
    const std::uint64_t elements =
        rect.conversion == Conversion::make_scale
            ? rect.rows * rect.cols
            : largest_window / element_bytes(type_read(rect, catalog.tensors[rect.source]));
    schedule.largest_piece = std::max(schedule.largest_piece, elements * size);
  }
}

}  // namespace

std::size_t Schedule::input_of(std::uint32_t source) const {
  if (source < inputs.size() && inputs[source].source == source) return source;  // as when all are loaded
  const auto found = std::ranges::lower_bound(inputs, source, {}, &Input::source);
  FST_ASSERT(found != inputs.end() && found->source == source);
  return found - inputs.begin();
}

std::span<const std::uint32_t> Schedule::rects_near(std::uint32_t source, Range range) const {
  const auto all = rects_from(source);
  if (all.size() <= most_rects_tried) return all;
  const auto reach = std::span(rect_reach).subspan(all.data() - rects.data(), all.size());
  const auto first = std::ranges::upper_bound(reach, range.begin, {}, &Range::end);
  const auto last = std::ranges::lower_bound(first, reach.end(), range.end, {}, &Range::begin);
  return all.subspan(first - reach.begin(), last - first);
}

Schedule make_schedule(const Catalog& catalog, const Layout& layout, unsigned device_count,
                       const ScheduleLimits& limits) {
  Schedule schedule{.limits = limits};
  route_outputs(layout, device_count, schedule);
  list_inputs(layout, schedule);
  order_crowded_inputs(catalog, layout, schedule);
  choose_scratch_copies(catalog, layout, limits, schedule);
  cut_windows(catalog, layout, limits, schedule);
  if (!schedule.scratch_copies.empty()) {
    add_quantizing_windows(catalog, limits, schedule);
  } else {
    interleave(schedule.windows);
  }
  measure(catalog, layout, schedule);
  return schedule;
}

std::optional<std::uint32_t> whole_copy_of(const Layout& layout, const Schedule& schedule,
                                           const SourceTensor& source, std::uint32_t index) {
  for (const std::uint32_t rect_index : schedule.rects_from(index)) {
    const CopyRect& rect = layout.rects[rect_index];
    const bool whole = bytes_of(type_read(rect, source), rect.rows * rect.cols) == source.bytes &&
                       layout.outputs[rect.output].bytes == source.bytes;
    if (whole && schedule.routes[rect.output].copied) return rect.output;
  }
  return std::nullopt;
}

std::vector<std::uint32_t> windows_to_complete(const Layout& layout, const Schedule& schedule) {
  std::vector<std::uint32_t> by_input(schedule.inputs.size());
  for (std::uint32_t i = 0; i < schedule.windows.size(); ++i) {
    for (const std::uint32_t source : schedule.sources_of(schedule.windows[i]))
      by_input[schedule.input_of(source)] = i + 1;
  }
  std::vector<std::uint32_t> by_output(layout.outputs.size());
  for (const CopyRect& rect : layout.rects) {
    by_output[rect.output] = std::max(by_output[rect.output], by_input[schedule.input_of(rect.source)]);
  }
  return by_output;
}

}  // namespace fst
