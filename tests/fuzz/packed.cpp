// The input is a packed file. Its head's checksum is put right, so that edits reach what lies behind that.
#include "checkpoint/packed.hpp"

#include <cstring>

#include "checkpoint/header.hpp"
#include "ops/crc.hpp"
#include "target.hpp"

void fst::test::fuzz(const std::string& input) {
  constexpr std::size_t crc_at = 12;
  constexpr std::size_t summed_from = 16;
  std::string file = input;
  if (!starts_as_packed(file)) file.insert(0, "FSTPACK\n");
  const std::uint64_t head_bytes = packed_head_bytes(file, file.size(), "fuzz");
  const auto summed = std::as_bytes(std::span(file)).subspan(summed_from, head_bytes - summed_from);
  const std::uint32_t crc = crc_finish(crc_extend(0, summed), summed.size());
  std::memcpy(&file[crc_at], &crc, sizeof crc);

  const Header header = parse_header(file, file.size(), "fuzz", false);
  const FrameTable& frames = *header.frames;
  expect(frames.start_of(0) == head_bytes && frames.start_of(frames.count()) == file.size(),
         "frames fill the file behind its head");
  std::uint64_t unpacked = 0;
  for (std::uint64_t i = 0; i < frames.count(); ++i) {
    const Frame frame = frames.frame(i);
    expect(frames.start_of(i) % group_bytes == 0 && frame.bytes % group_bytes == 0,
           "frames are whole groups");
    expect(frame.packed_bytes == frames.start_of(i + 1) - frames.start_of(i),
           "frames have nothing between them");
    expect(frame.packed_bytes > 0 && frame.bytes <= frame_bytes && frame.packing <= Packing::float32,
           "a frame's sizes and method are possible");
    expect(frame.packing == Packing::plain ? frame.packed_bytes == frame.bytes
                                           : frame.packed_bytes < frame.bytes,
           "only a plain frame is as large as its data");
    unpacked += frame.bytes;
  }
  std::uint64_t end = 0;
  for (const SourceTensor& tensor : header.tensors) {
    expect(tensor.offset == end && tensor.bytes <= unpacked - end, "tensors tile the unpacked data");
    end += tensor.bytes;
  }
  expect(end == frames.data_bytes() && unpacked - end < group_bytes, "only padding follows the tensors");
}
