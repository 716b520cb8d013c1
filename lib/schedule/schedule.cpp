#include "schedule/schedule.hpp"

#include <algorithm>

#include "schedule/geometry.hpp"
#include "schedule/scratch.hpp"
#include "schedule/window_order.hpp"
#include "schedule/windows.hpp"
#include "sys/assert.hpp"
#include "sys/reserve.hpp"

namespace fst {
namespace {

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
  for (const std::uint32_t source : layout.checked_sources)
    keys.push_back((std::uint64_t{source} << 32) | no_rect);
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

void measure(const Catalog& catalog, const Layout& layout, Schedule& schedule) {
  const auto note_read = [&](Range read) {
    schedule.largest_read = std::max(
        schedule.largest_read, round_up(read.end, read_alignment) - round_down(read.begin, read_alignment));
  };
  for (const Range stretch : schedule.stretches) {
    schedule.bytes_to_read += stretch.size();
    note_read(stretch);
  }
  std::uint64_t largest_window = schedule.largest_gathered;
  for (const Window& window : schedule.windows) {
    if (window.from_scratch || !schedule.limits.gathers)
      largest_window = std::max(largest_window, window.bytes());
    if (!window.packed) continue;
    note_read(window.stored);
    schedule.largest_unpacked =
        std::max(schedule.largest_unpacked, frames_in(window.range()).size() * frame_bytes);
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
  FST_ASSERT(!limits.gathers || catalog.packed.empty());
  Schedule schedule{.limits = limits};
  route_outputs(layout, device_count, schedule);
  list_inputs(layout, schedule);
  order_crowded_inputs(catalog, layout, schedule);
  choose_scratch_copies(catalog, layout, limits, schedule);
  cut_windows(catalog, layout, schedule);
  if (!schedule.scratch_copies.empty()) {
    add_quantizing_windows(catalog, limits, schedule);
  } else {
    order_windows(schedule);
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
