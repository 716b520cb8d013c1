// A packed file: a safetensors header, a table of frames, and the frames. docs/packed-format.md specifies it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/source.hpp"
#include "ops/frame.hpp"
#include "sys/numbers.hpp"

namespace fst {

constexpr std::string_view packed_extension = ".fstpack";

/// An entry of the table, as it is stored.
struct FrameEntry {
  std::uint32_t crc = 0;     ///< zlib's, of the unpacked bytes
  std::uint16_t groups = 0;  ///< its packed size
  std::uint16_t packing = 0;
};

/// The indices of the frames that hold a range of the data.
constexpr Range frames_in(Range data) { return {data.begin / frame_bytes, divide_up(data.end, frame_bytes)}; }

/// Where the frames of a file lie. Offsets "in the data" count unpacked bytes from the first tensor's first.
class FrameTable {
 public:
  /// Throws Error (checkpoint) unless every entry is possible.
  FrameTable(std::vector<FrameEntry> entries, std::uint64_t data_bytes, std::uint64_t first_frame,
             const std::string& path);

  [[nodiscard]] std::uint64_t count() const { return entries_.size(); }
  [[nodiscard]] std::uint64_t data_bytes() const { return data_bytes_; }

  /// In the file. That of frame count() is where the last one ends.
  [[nodiscard]] std::uint64_t start_of(std::uint64_t frame) const { return starts_[frame]; }

  /// The bytes of the file that a range of the data is unpacked from.
  [[nodiscard]] Range stored(Range data) const {
    return {starts_[frames_in(data).begin], starts_[frames_in(data).end]};
  }

  /// With `from` and `to` left at 0.
  [[nodiscard]] Frame frame(std::uint64_t index) const;

 private:
  [[nodiscard]] std::uint32_t unpacked_bytes(std::uint64_t index) const;

  std::vector<FrameEntry> entries_;
  std::vector<std::uint64_t> starts_;
  std::uint64_t data_bytes_;
};

/// The bytes of a packed file that tell it from any other, and say how long its head is.
constexpr std::uint64_t packed_preamble_bytes = 32;

bool starts_as_packed(std::string_view start);

/// The size of all that precedes the frames of a file with this much header and data.
std::uint64_t packed_head_bytes(std::uint64_t header_bytes, std::uint64_t data_bytes);

/// The same from a file's first bytes. Throws Error (checkpoint) if it is too new, or too short for that.
std::uint64_t packed_head_bytes(std::string_view start, std::uint64_t file_bytes, const std::string& path);

/// `header` is what encode_header() gives. The data is padded with zeros to whole groups before it is packed.
std::string encode_packed_head(std::string_view header, std::uint64_t data_bytes,
                               std::span<const FrameEntry> entries);

struct PackedHead {
  std::string_view header;  ///< as a safetensors file starts
  FrameTable frames;
};

/// `start` includes the whole head. Throws Error (checkpoint).
PackedHead parse_packed_head(std::string_view start, std::uint64_t file_bytes, const std::string& path);

/// Reads a packed file by offsets in its data. A damaged frame throws Error (integrity).
std::unique_ptr<FileHandle> make_unpacking_handle(std::unique_ptr<FileHandle> file,
                                                  std::shared_ptr<const FrameTable> frames, std::string path);

}  // namespace fst
