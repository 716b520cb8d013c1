// A frame: a stretch of a packed file's data that unpacks by itself. docs/packed-format.md specifies it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fst {

/// What every frame but a file's last unpacks to.
constexpr std::uint32_t frame_bytes = 128 * 1024;

/// A frame's sizes, packed and unpacked, are multiples of this, and so are its addresses.
constexpr std::uint32_t group_bytes = 16;

/// Which bits of the data are Huffman-coded. The values are stored in files.
enum class Packing : std::uint8_t {
  plain = 0,
  float8 = 1,   ///< bits 3 to 6 of each byte
  float16 = 2,  ///< bits 7 to 14 of each two bytes
  float32 = 3,  ///< bits 23 to 30 of each four bytes
};

/// The work of unpacking one frame. Its bytes may be anything, but these fields have been checked:
/// `packed_bytes` equals `bytes` in a plain frame and is smaller in any other, and neither is 0.
struct Frame {
  std::uint32_t from = 0;  ///< offset from Unpacking::packed
  std::uint32_t to = 0;    ///< offset from Unpacking::unpacked
  std::uint32_t packed_bytes = 0;
  std::uint32_t bytes = 0;
  std::uint32_t crc = 0;  ///< the linear part (see crc_math.hpp) of the unpacked bytes' CRC
  Packing packing = Packing::plain;
};

/// What the frames of one call share. The addresses are on one device.
struct Unpacking {
  const std::byte* packed = nullptr;
  std::byte* unpacked = nullptr;
  /// Raised to at least Frame::to + 1 for a frame that is malformed or has another CRC. No other queue may be
  /// using it.
  std::uint32_t* fault = nullptr;
};

}  // namespace fst
