#include "save/packed_writer.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "checkpoint/packed.hpp"
#include "ops/crc.hpp"
#include "ops/packing.hpp"
#include "save/frame_store.hpp"
#include "schedule/geometry.hpp"
#include "sys/assert.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// Aligned writes of this size leave huge pages in the page cache, from which the next load is faster.
constexpr std::uint64_t batch_bytes = 2 * MiB;

/// Calls visit(range) for the bytes of an output that its rectangles write.
template <class Visit>
void visit_written_bytes(const Layout& layout, const Output& output, const Visit& visit) {
  std::uint64_t elements = 0;
  for (const CopyRect& rect : layout.rects_of(output)) elements += rect.rows * rect.cols;
  if (bytes_of(output.dtype, elements) == output.bytes) return visit(Range{0, output.bytes});
  for (const CopyRect& rect : layout.rects_of(output)) {
    const std::uint64_t row_bytes = bytes_of(output.dtype, rect.transposed ? rect.rows : rect.cols);
    for (std::uint64_t row = 0; row < (rect.transposed ? rect.cols : rect.rows); ++row) {
      const std::uint64_t begin = bytes_of(output.dtype, rect.to + (row * rect.to_pitch));
      visit(Range{begin, begin + row_bytes});
    }
  }
}

/// A frame is gathered in a cell until all its bytes have come, and then waits in a cell, packed.
struct WaitingFrame {
  std::optional<FrameStore::Cell> cell;
  std::uint32_t bytes_left = 0;  ///< to come or, once it is packed, to be written
};

/// A frame's place is known only once all those before it are packed.
struct GrowingFile {
  explicit GrowingFile(const SavedFile& file)
      : padded_bytes(round_up(file.data_bytes, group_bytes)),
        frames(divide_up(padded_bytes, frame_bytes)),
        entries(frames.size()),
        placed_end(packed_head_bytes(file.data_offset, file.data_bytes)),
        batched_end(placed_end) {}

  [[nodiscard]] Range range_of(std::uint64_t frame) const {
    return {frame * frame_bytes, std::min((frame + 1) * frame_bytes, padded_bytes)};
  }
  /// 0 until it is packed.
  [[nodiscard]] std::uint32_t packed_bytes(std::uint64_t frame) const {
    return entries[frame].groups * group_bytes;
  }

  void expect(Range data) {
    while (data.begin < data.end) {
      const std::uint64_t frame = data.begin / frame_bytes;
      const std::uint64_t end = std::min(data.end, range_of(frame).end);
      frames[frame].bytes_left += end - data.begin;
      data.begin = end;
    }
  }

  std::uint64_t padded_bytes;
  std::vector<WaitingFrame> frames;
  std::vector<FrameEntry> entries;
  std::uint64_t placed = 0;         ///< how many of the first frames are packed
  std::uint64_t placed_end;         ///< in the file, like the next
  std::uint64_t batched_end;        ///< some thread has undertaken to write all that precedes this
  std::uint64_t batched = 0;        ///< how many frames that includes whole
  std::uint32_t batched_bytes = 0;  ///< and how much of the next
};

/// One write to a file.
struct FrameBatch {
  struct Part {
    std::uint64_t frame;
    FrameStore::Cell cell;
    std::uint32_t offset;
    std::uint32_t bytes;
  };
  std::uint64_t offset = 0;
  std::vector<Part> parts;
};

struct PackingSpace {
  FrameBuffer gathered;
  FrameBuffer packed;
  FrameBuffer unpacked;
  std::array<std::byte, batch_bytes> batch;
};

/// The thread that completes a frame packs it, and then writes whatever batches that has made ready. No
/// thread ever waits for another's rows.
class PackedWriter final : public DataWriter {
 public:
  PackedWriter(const SavedSet& set, const Layout& layout, const std::filesystem::path& folder,
               const PackedWriting& writing)
      : set_(set),
        opened_(set, folder),
        store_(writing.memory_bytes, folder),
        files_(set.saved_files().begin(), set.saved_files().end()) {
    for (std::uint32_t output = 0; output < layout.outputs.size(); ++output) {
      const SavedPlace place = set.place_of(output);
      const auto expect = [&](Range bytes) {
        files_[place.saved_file].expect({place.offset + bytes.begin, place.offset + bytes.end});
      };
      if (writing.only_rectangles) {
        visit_written_bytes(layout, layout.outputs[output], expect);
      } else {
        expect({0, layout.outputs[output].bytes});
      }
    }
    // A frame of nothing but padding would hold up all that follow it.
    for (std::uint32_t file = 0; file < files_.size(); ++file) {
      for (std::uint64_t frame = 0; frame < files_[file].frames.size(); ++frame) {
        if (files_[file].frames[frame].bytes_left == 0) pack_gathered(file, frame);
      }
    }
  }

  void write(std::uint32_t file, const Extent& target, const std::byte* rows) override {
    for (std::uint64_t frame = target.offset / frame_bytes; frame * frame_bytes < target.end(); ++frame) {
      const Range range = files_[file].range_of(frame);
      clip(target, 1, range, [&](const Cells& cells) {
        const std::byte* first = rows + (cells.row * target.row_bytes) + cells.col;
        if (cells.cols == range.size()) return pack(file, frame, {first, range.size()}, *borrow_space());
        Extent part = within(target, 1, cells);
        part.offset -= range.begin;
        if (gather(files_[file].frames[frame], part, first)) pack_gathered(file, frame);
      });
    }
  }

  std::uint64_t finish(std::uint32_t file, std::string_view header, std::uint32_t data_crc) override {
    const GrowingFile& growing = files_[file];
    const SavedFile& saved = set_.saved_files()[file];
    std::uint32_t frames_crc = 0;
    for (std::uint64_t frame = 0; frame < growing.frames.size(); ++frame) {
      if (growing.packed_bytes(frame) == 0) pack_gathered(file, frame);
      const std::uint64_t bytes = growing.range_of(frame).size();
      frames_crc =
          crc_shift(crc_powers(), frames_crc, bytes) ^ growing.entries[frame].crc ^ crc_finish(0, bytes);
    }
    if (frames_crc != crc_shift(crc_powers(), data_crc, growing.padded_bytes - saved.data_bytes))
      fail_packing(file, "its frames' checksums disagree with its tensors'");
    FST_ASSERT(growing.batched == growing.frames.size() && header.size() == saved.data_offset);

    const std::string head = encode_packed_head(header, saved.data_bytes, growing.entries);
    const std::shared_ptr<const File> opened = opened_.open(file);
    opened->write(0, std::as_bytes(std::span(head)));
    opened->sync();
    return growing.placed_end;
  }

 private:
  [[noreturn]] void fail_packing(std::uint32_t file, std::string_view cause) const {
    fail(Failure::integrity,
         "{} could not be packed: {}. Nothing was saved. Try again, and if it recurs, test the memory and "
         "the disk, or save without --pack.",
         set_.saved_files()[file].file_name(), cause);
  }

  /// One that no other thread is using, for as long as the result lives.
  std::shared_ptr<PackingSpace> borrow_space() {
    const std::lock_guard guard(mutex_);
    if (idle_spaces_.empty()) {
      spaces_.push_back(std::make_unique_for_overwrite<PackingSpace>());
      idle_spaces_.reserve(spaces_.size());
      idle_spaces_.push_back(spaces_.back().get());
    }
    PackingSpace* space = idle_spaces_.back();
    idle_spaces_.pop_back();
    return {space, [this](PackingSpace* done) {
              const std::lock_guard returning(mutex_);
              idle_spaces_.push_back(done);
            }};
  }

  FrameStore::Cell cell_to_gather_in(WaitingFrame& frame) {
    const std::lock_guard guard(mutex_);
    if (!frame.cell) {
      frame.cell = store_.take();
      store_.write(*frame.cell, 0, zeros_);
    }
    return *frame.cell;
  }

  /// True if the frame is then complete.
  bool gather(WaitingFrame& frame, const Extent& part, const std::byte* rows) {
    const FrameStore::Cell cell = cell_to_gather_in(frame);
    for (std::uint64_t row = 0; row < part.rows; ++row)
      store_.write(cell, part.offset + (row * part.pitch), {rows + (row * part.row_bytes), part.row_bytes});
    const std::lock_guard guard(mutex_);
    FST_ASSERT(part.bytes() <= frame.bytes_left);
    frame.bytes_left -= part.bytes();
    return frame.bytes_left == 0;
  }

  void pack_gathered(std::uint32_t file, std::uint64_t frame) {
    const std::shared_ptr<PackingSpace> space = borrow_space();
    const auto data = std::span(space->gathered).first(files_[file].range_of(frame).size());
    const FrameStore::Cell cell = cell_to_gather_in(files_[file].frames[frame]);
    store_.read(cell, 0, data);
    store_.give_back(cell);
    pack(file, frame, data, *space);
  }

  void pack(std::uint32_t file, std::uint64_t frame, std::span<const std::byte> data, PackingSpace& space) {
    const auto [packing, bytes] = pack_frame(data, space.packed);
    const auto packed = std::span(space.packed).first(bytes);
    const auto unpacked = std::span(space.unpacked).first(data.size());
    if (!unpack_frame(packing, packed, unpacked) ||
        std::memcmp(unpacked.data(), data.data(), data.size()) != 0)
      fail_packing(file, fmt::format("frame {} doesn't unpack to what it was packed from", frame));
    const FrameEntry entry{crc_finish(crc_extend(0, unpacked), unpacked.size()),
                           static_cast<std::uint16_t>(bytes / group_bytes),
                           static_cast<std::uint16_t>(packing)};
    const FrameStore::Cell cell = store_.take();
    store_.write(cell, 0, packed);
    place(files_[file], frame, entry, cell);
    while (const std::optional<FrameBatch> batch = next_batch(files_[file])) write_batch(file, *batch, space);
  }

  void place(GrowingFile& file, std::uint64_t frame, const FrameEntry& entry, FrameStore::Cell cell) {
    const std::lock_guard guard(mutex_);
    FST_ASSERT(file.packed_bytes(frame) == 0);
    file.entries[frame] = entry;
    file.frames[frame] = {cell, file.packed_bytes(frame)};
    for (; file.placed < file.frames.size() && file.packed_bytes(file.placed) != 0; ++file.placed)
      file.placed_end += file.packed_bytes(file.placed);
  }

  std::optional<FrameBatch> next_batch(GrowingFile& file) {
    const std::lock_guard guard(mutex_);
    std::uint64_t end = round_up(file.batched_end + 1, batch_bytes);
    if (file.placed == file.frames.size()) end = std::min(end, file.placed_end);
    if (end > file.placed_end || end == file.batched_end) return std::nullopt;
    FrameBatch batch{.offset = file.batched_end};
    while (file.batched_end < end) {
      const std::uint32_t rest = file.packed_bytes(file.batched) - file.batched_bytes;
      const std::uint32_t bytes = std::min<std::uint64_t>(rest, end - file.batched_end);
      batch.parts.push_back(
          {file.batched, file.frames[file.batched].cell.value(), file.batched_bytes, bytes});
      file.batched_end += bytes;
      file.batched_bytes = bytes == rest ? 0 : file.batched_bytes + bytes;
      file.batched += bytes == rest ? 1 : 0;
    }
    return batch;
  }

  void write_batch(std::uint32_t file, const FrameBatch& batch, PackingSpace& space) {
    std::size_t size = 0;
    for (const FrameBatch::Part& part : batch.parts) {
      store_.read(part.cell, part.offset, std::span(space.batch).subspan(size, part.bytes));
      size += part.bytes;
      const std::lock_guard guard(mutex_);
      WaitingFrame& frame = files_[file].frames[part.frame];
      frame.bytes_left -= part.bytes;
      if (frame.bytes_left == 0) store_.give_back(part.cell);
    }
    const std::shared_ptr<const File> opened = opened_.open(file);
    opened->write(batch.offset, std::span(space.batch).first(size));
    // The disk then works while the CPUs pack. Errors show in the final sync.
    ::sync_file_range(opened->descriptor(), static_cast<off_t>(batch.offset), static_cast<off_t>(size),
                      SYNC_FILE_RANGE_WRITE);
  }

  const SavedSet& set_;
  const FrameBuffer zeros_{};
  OpenFiles opened_;
  FrameStore store_;
  std::mutex mutex_;  ///< guards the rest
  std::vector<GrowingFile> files_;
  std::vector<std::unique_ptr<PackingSpace>> spaces_;
  std::vector<PackingSpace*> idle_spaces_;
};

}  // namespace

std::unique_ptr<DataWriter> make_packed_writer(const SavedSet& set, const Layout& layout,
                                               const std::filesystem::path& folder,
                                               const PackedWriting& writing) {
  return std::make_unique<PackedWriter>(set, layout, folder, writing);
}

}  // namespace fst
