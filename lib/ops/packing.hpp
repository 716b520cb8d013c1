// Packing and unpacking frames on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/frame.hpp"

namespace fst {

struct PackedFrame {
  Packing packing = Packing::plain;
  std::uint32_t bytes = 0;
};

/// Writes `data`, which is whole groups and at most a frame, to the start of `into` by the method that a
/// sample favours, or plain if that saves less than 2%. `into` is at least as large, and all of that much may
/// be written. The same data always gives the same bytes.
PackedFrame pack_frame(std::span<const std::byte> data, std::span<std::byte> into);

/// Fills `into`, and touches nothing outside the two spans. False if the frame is malformed.
[[nodiscard]] bool unpack_frame(Packing packing, std::span<const std::byte> packed,
                                std::span<std::byte> into);

}  // namespace fst
