#include "schedule/windows.hpp"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "schedule/geometry.hpp"
#include "schedule/scratch.hpp"

namespace fst {
namespace {

/// Narrower rows share windows, whose readers skip the gaps: a window a row would mean a copy a row.
constexpr std::uint64_t narrowest_row_with_own_windows = 256 * KiB;

/// How many times its kept bytes a gathered window may cover. All of that stays mapped until it is delivered.
constexpr std::uint64_t sparsest_window = 16;

/// Files that are read in order come from a server. It checks and decodes them a megabyte at a time, and
/// would do so twice for a megabyte that two windows share.
std::uint64_t window_border(const ScheduleLimits& limits) {
  return limits.keeps_file_order && !limits.gathers && limits.window_bytes >= 4 * MiB ? MiB : read_alignment;
}

/// Counts what each device keeps of the window that is being cut. The count may be too high, never too low.
class KeptBytes {
 public:
  KeptBytes(const Catalog& catalog, const Layout& layout, const Schedule& schedule)
      : catalog_(catalog),
        layout_(layout),
        schedule_(schedule),
        so_far_(schedule.device_count()),
        in_range_(so_far_.size()) {}

  void start_window() { std::ranges::fill(so_far_, 0); }

  /// Whether the window has room for this range of a source too.
  bool fits(std::uint32_t source, Range range) {
    count(source, range);
    for (std::size_t device = 0; device < so_far_.size(); ++device) {
      if (so_far_[device] + in_range_[device] > schedule_.limits.window_bytes) return false;
    }
    return true;
  }

  /// Adds as many whole units of the range as fit, but at least one, and gives their end.
  std::uint64_t take(std::uint32_t source, Range range, std::uint64_t unit) {
    if (!fits(source, range)) {
      std::uint64_t fitting = 1;
      for (std::uint64_t too_many = divide_up(range.size(), unit); fitting + 1 < too_many;) {
        const std::uint64_t units = (fitting + too_many) / 2;
        (fits(source, {range.begin, range.begin + (units * unit)}) ? fitting : too_many) = units;
      }
      range.end = std::min(range.end, range.begin + (fitting * unit));
      count(source, range);
    }
    for (std::size_t device = 0; device < so_far_.size(); ++device) so_far_[device] += in_range_[device];
    return range.end;
  }

  [[nodiscard]] std::uint64_t most() const { return std::ranges::max(so_far_); }

  [[nodiscard]] std::uint64_t devices() const {
    std::uint64_t bits = 0;
    for (std::size_t device = 0; device < so_far_.size(); ++device)
      bits |= static_cast<std::uint64_t>(so_far_[device] > 0) << device;
    return bits;
  }

 private:
  void count(std::uint32_t source, Range range) {
    const ScratchCopy* copy = schedule_.scratch_copy(source);
    for (std::size_t device = 0; device < in_range_.size(); ++device)
      in_range_[device] = copy != nullptr && (copy->devices >> device & 1) != 0 ? range.size() : 0;
    for (const std::uint32_t index : schedule_.rects_near(source, range)) {
      const CopyRect& rect = layout_.rects[index];
      std::uint64_t& bytes = in_range_[schedule_.routes[rect.output].device];
      // Where rectangles overlap and add up to more than the range, the range is gathered in their place.
      clip(source_extent(rect, catalog_.tensors[source]), 1, range,
           [&](const Cells& cells) { bytes = std::min(range.size(), bytes + (cells.rows * cells.cols)); });
    }
  }

  const Catalog& catalog_;
  const Layout& layout_;
  const Schedule& schedule_;
  std::vector<std::uint64_t> so_far_;
  std::vector<std::uint64_t> in_range_;
};

/// Turns the needed ranges of sources, given in file order, into windows.
class WindowCutter {
 public:
  WindowCutter(const Catalog& catalog, const Layout& layout, Schedule& schedule)
      : catalog_(catalog),
        layout_(layout),
        limits_(schedule.limits),
        schedule_(schedule),
        kept_(catalog, layout, schedule),
        checked_(layout.checked_sources.begin(), layout.checked_sources.end()) {}

  /// No later source joins the windows so far.
  void break_here() { may_extend_ = false; }

  void add(std::uint32_t index) {
    const SourceTensor& source = catalog_.tensors[index];
    frames_ = catalog_.frames_of(source.file);
    const std::uint64_t unit = list_ranges(index);
    if (ranges_.empty()) return;
    ring_bytes_in_window_ += bytes_in_ring(schedule_.scratch_copy(index), source);
    if (ring_bytes_in_window_ > ring_bytes_per_window(limits_)) break_here();
    const std::uint64_t rects = schedule_.rects_from(index).size();
    if (rects_in_window_ + rects > most_rects_a_window) break_here();
    std::ranges::sort(ranges_, {}, &Range::begin);
    schedule_.sources.push_back(index);
    Range joined;
    for (auto [begin, end] : ranges_) {
      // A window must not end inside an element of any type that the source is read as.
      begin = source.offset + round_down(begin - source.offset, unit);
      end = source.offset + std::min(round_up(end - source.offset, unit), source.bytes);
      if (begin > joined.end) cover(index, unit, std::exchange(joined, {begin, end}));
      joined.end = std::max(joined.end, end);
    }
    cover(index, unit, joined);
    rects_in_window_ += rects;
  }

 private:
  /// Lists what must be read of a source, and gives the size of the units that it may be cut into.
  std::uint64_t list_ranges(std::uint32_t index) {
    const SourceTensor& source = catalog_.tensors[index];
    std::uint64_t unit = element_bytes(source.dtype);
    ranges_.clear();
    converts_ = schedule_.scratch_copy(index) != nullptr;
    // Frames have checksums of their own, so a part of a packed tensor can be checked without the rest.
    const bool checked_whole = frames_ != nullptr ? checked_.contains(index) : source.stored_crc.has_value();
    if (schedule_.scratch_copy(index) != nullptr || checked_whole)
      ranges_.push_back({source.offset, source.offset + source.bytes});
    for (const std::uint32_t rect_index : schedule_.rects_from(index)) {
      const CopyRect& rect = layout_.rects[rect_index];
      const Extent extent = source_extent(rect, source);
      converts_ = converts_ || !schedule_.routes[rect.output].copied;
      unit = std::max(
          unit, takes_row_peaks(rect, source) ? extent.row_bytes : element_bytes(type_read(rect, source)));
      if (!reads_row_by_row(extent)) {
        ranges_.push_back({extent.offset, extent.end()});
        continue;
      }
      for (std::uint64_t at = extent.offset; at < extent.end(); at += extent.pitch)
        ranges_.push_back({at, at + extent.row_bytes});
    }
    return unit;
  }

  [[nodiscard]] bool reads_row_by_row(const Extent& extent) const {
    if (frames_ != nullptr) return may_skip_frames(extent);
    return !limits_.gathers && !extent.contiguous() && extent.row_bytes >= narrowest_row_with_own_windows &&
           extent.pitch - extent.row_bytes >= smallest_gap_skipped;
  }

  void cover(std::uint32_t index, std::uint64_t unit, Range rest) {
    const SourceTensor& source = catalog_.tensors[index];
    const auto position = static_cast<std::uint32_t>(schedule_.sources.size() - 1);
    while (rest.begin < rest.end) {
      const Range first_unit{rest.begin, rest.begin + unit};
      if (!extends_to(index, first_unit)) start_window(source.file, position, first_unit);
      Window& window = schedule_.windows.back();
      window.end = std::min(rest.end, source.offset + round_down(limit_ - source.offset, unit));
      if (limits_.gathers || (window.packed && schedule_.device_count() > 1)) {
        window.end = kept_.take(index, {rest.begin, window.end}, unit);
        window.devices = kept_.devices();
      }
      if (limits_.gathers) schedule_.largest_gathered = std::max(schedule_.largest_gathered, kept_.most());
      // Frames that are only read to be checked need a device too.
      if (window.packed && window.devices == 0) window.devices = 1;
      add_to_stretches(window, {rest.begin, window.end});
      rest.begin = window.end;
      window.converts = window.converts || converts_;
      window.source_count = position + 1 - window.first_source;
    }
  }

  void add_to_stretches(Window& window, Range range) {
    const Range stored = window.packed ? frames_->stored(range) : range;
    if (window.stretch_count == 0) window.stored.begin = stored.begin;
    if (window.stretch_count == 0 || stored.begin >= window.stored.end + smallest_gap_skipped) {
      schedule_.stretches.push_back(stored);
      ++window.stretch_count;
    }
    window.stored.end = schedule_.stretches.back().end = stored.end;
  }

  bool extends_to(std::uint32_t source, Range unit) {
    if (!may_extend_ || unit.end > limit_) return false;
    const Window& window = schedule_.windows.back();
    if (window.file != catalog_.tensors[source].file) return false;
    if (window.packed) return true;
    return limits_.gathers ? kept_.fits(source, unit) : unit.begin < window.end + smallest_gap_skipped;
  }

  void start_window(std::uint32_t file, std::uint32_t first_source, Range first_unit) {
    schedule_.windows.push_back({.file = file,
                                 .begin = first_unit.begin,
                                 .first_source = first_source,
                                 .first_stretch = static_cast<std::uint32_t>(schedule_.stretches.size()),
                                 .packed = frames_ != nullptr});
    // A window that starts just short of a block's end would otherwise be a block too small.
    limit_ = std::max(limit_from(first_unit.end - 1), first_unit.end);
    may_extend_ = true;
    ring_bytes_in_window_ = 0;
    rects_in_window_ = 0;
    kept_.start_window();
  }

  /// How far a window may reach from the block or the frame that holds this byte.
  [[nodiscard]] std::uint64_t limit_from(std::uint64_t offset) const {
    if (frames_ == nullptr) {
      const std::uint64_t span = limits_.window_bytes * (limits_.gathers ? sparsest_window : 1);
      return round_down(offset, window_border(limits_)) + std::min(span, limits_.stored_bytes);
    }
    const std::uint64_t first = offset / frame_bytes;
    std::uint64_t end = std::min(frames_->count(), first + divide_up(limits_.window_bytes, frame_bytes));
    while (end > first + 1 && frames_->start_of(end) - frames_->start_of(first) > limits_.stored_bytes) --end;
    return end * frame_bytes;
  }

  const Catalog& catalog_;
  const Layout& layout_;
  const ScheduleLimits& limits_;
  Schedule& schedule_;
  KeptBytes kept_;
  std::unordered_set<std::uint32_t> checked_;
  const FrameTable* frames_ = nullptr;  ///< of the source that is being added, if it is packed
  std::vector<Range> ranges_;
  std::uint64_t limit_ = 0;
  std::uint64_t ring_bytes_in_window_ = 0;
  std::uint64_t rects_in_window_ = 0;
  bool may_extend_ = false;
  bool converts_ = false;
};

}  // namespace

void cut_windows(const Catalog& catalog, const Layout& layout, Schedule& schedule) {
  WindowCutter cutter(catalog, layout, schedule);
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

}  // namespace fst
