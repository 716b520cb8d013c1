#include "pipeline/unpacking.hpp"

#include <algorithm>
#include <bit>

#include "sys/assert.hpp"

namespace fst {
namespace {

void append_joined(std::vector<Range>& ranges, Range range) {
  if (!ranges.empty() && ranges.back().end == range.begin) {
    ranges.back().end = range.end;
  } else {
    ranges.push_back(range);
  }
}

/// For each frame of the window, a bit for each portion whose pieces touch it.
std::vector<std::uint64_t> users_of_frames(const Window& window, const OpenWindow& open) {
  const Range frames = frames_in(window.range());
  std::vector<std::uint64_t> users(frames.size());
  for (std::size_t index = 0; index < open.portions.size(); ++index) {
    const auto use = [&](Range bytes) {
      const auto [first, end] = frames_in(bytes);
      for (std::uint64_t frame = first; frame < end; ++frame) users[frame - frames.begin] |= 1ULL << index;
    };
    for (const Piece& piece : open.portions[index].pieces) {
      const Extent& rows = piece.source;
      if (rows.bytes() == 0) continue;
      if (!may_skip_frames(rows)) {
        use({rows.offset, rows.end()});
        continue;
      }
      for (std::uint64_t at = rows.offset; at < rows.end(); at += rows.pitch) use({at, at + rows.row_bytes});
    }
  }
  return users;
}

}  // namespace

void share_frames(const Run& run, OpenWindow& open) {
  const Window& window = run.schedule.windows[open.index];
  const FrameTable& table = *run.catalog.frames_of(window.file);
  const std::span<const Range> stretches = run.schedule.stretches_of(window);
  std::uint64_t frame = window.begin / frame_bytes;
  for (std::uint64_t users : users_of_frames(window, open)) {
    const bool is_read = std::ranges::any_of(stretches, [&](Range stretch) {
      return stretch.begin <= table.start_of(frame) && table.start_of(frame) < stretch.end;
    });
    FST_ASSERT(is_read || users == 0);
    if (is_read && users == 0) users = 1;  // it is read only to be checked
    for (std::size_t index = 0; index < open.portions.size(); ++index) {
      if ((users >> index & 1) != 0) append_joined(open.portions[index].frames, {frame, frame + 1});
    }
    if (is_read) {
      append_joined(
          open.portions[std::countr_zero(users)].vouched,
          {std::max(window.begin, frame * frame_bytes), std::min(window.end, (frame + 1) * frame_bytes)});
    }
    ++frame;
  }
}

std::uint64_t unpack(const Run& run, const OpenWindow& open, const Portion& portion, std::uint32_t* fault) {
  const Window& window = run.schedule.windows[open.index];
  const FrameTable& table = *run.catalog.frames_of(window.file);
  const Slot& slot = *portion.slot;
  const bool crosses_bus = run.settings.path == Path::bus;
  const std::byte* stored = first_byte_read(run, open, portion);
  std::byte* staging = run.staging(slot.device, slot.index);
  FST_ASSERT(!crosses_bus || window.stored.size() <= run.sizes.staging_bytes);
  std::uint64_t bytes_sent = 0;
  std::vector<Frame> frames;
  for (const auto [first, end] : portion.frames) {
    const Range unsent{std::max(table.start_of(first) - window.stored.begin, open.borrowed_bytes),
                       table.start_of(end) - window.stored.begin};
    if (crosses_bus && unsent.begin < unsent.end) {
      slot.queue->upload(staging + unsent.begin, stored + (unsent.begin - open.borrowed_bytes),
                         unsent.size());
      bytes_sent += unsent.size();
    }
    for (std::uint64_t index = first; index < end; ++index) {
      Frame& frame = frames.emplace_back(table.frame(index));
      frame.from = table.start_of(index) - window.stored.begin;
      frame.to = (index - (window.begin / frame_bytes)) * frame_bytes;
      FST_ASSERT(frame.to + frame.bytes <= run.sizes.area_bytes);
    }
  }
  slot.queue->unpack({crosses_bus ? staging : stored, run.unpacking_area(slot.device, portion.area), fault},
                     frames);
  return bytes_sent;
}

}  // namespace fst
