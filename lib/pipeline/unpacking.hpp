// A window of a packed file. Its frames reach each device as they are stored, and are unpacked there into an
// area that has room for the whole window. From then on that area is what staging memory is to other windows.
#pragma once

#include <cstdint>

#include "pipeline/open_window.hpp"

namespace fst {

/// Decides which frames each of a cut window's portions gets.
void share_frames(const Run& run, OpenWindow& open);

/// Queues the uploads and the unpacking, and gives the bytes sent.
std::uint64_t unpack(const Run& run, const OpenWindow& open, const Portion& portion, std::uint32_t* fault);

/// Where the first byte of the window lies once it is unpacked.
inline std::byte* unpacked_address(const Run& run, const OpenWindow& open, const Portion& portion) {
  return run.unpacking_area(portion.slot->device, portion.area) +
         (run.schedule.windows[open.index].begin % frame_bytes);
}

}  // namespace fst
