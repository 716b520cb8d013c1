#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/backend.hpp"
#include "pipeline/run.hpp"
#include "schedule/pieces.hpp"

namespace fst {

/// Room for one window on its way from the files to the outputs.
struct Slot {
  /// A slot goes through these in order, and round again. One whose window needs no reading skips `reading`.
  enum class State : std::uint8_t {
    free,
    reading,     ///< threads fill it, a chunk each
    parked,      ///< it is full, and waits for a thread and for any windows that must come first
    delivering,  ///< one thread queues its copies and ops
    copying,     ///< the devices work on it
  };

  // These last from run to run.
  unsigned index = 0;
  std::shared_ptr<std::byte> memory;  ///< on the host
  std::uint64_t memory_bytes = 0;
  std::shared_ptr<void> pinned;                      ///< from its first delivery on
  std::vector<std::shared_ptr<void>> registrations;  ///< by device: of its staging memory, for direct reads
  std::vector<std::unique_ptr<Queue>> queues;        ///< by device

  // The pool's, under its lock.
  State state = State::free;
  std::uint32_t window = 0;
  std::uint64_t reads_left = 0;

  // Made once for each window, by the first thread that needs them.
  std::mutex cutting;
  bool is_cut = false;
  std::vector<Piece> pieces;         ///< by device, then by source
  std::vector<const Piece*> copies;  ///< those of copied outputs, by source
  std::vector<Extent> wanted;        ///< each piece's source
  bool reads_whole = false;          ///< the bytes between those are needed too
  std::byte* final_place = nullptr;  ///< in the outputs, if the whole window can be read straight there

  bool read_in_place = false;  ///< the reader did use `final_place`
};

/// Whether the place that a piece was read or uploaded to serves as its destination, so that it needs no op.
inline bool stays_where_read(const Run& run, const Slot& slot, const Piece& piece) {
  return slot.read_in_place ||
         (!run.destination.keeps_outputs() && run.is_copied(piece.output) && piece.source.contiguous());
}

/// Where a byte of the slot's window is read to, unless that is in place. `device` matters on Path::direct.
inline std::byte* read_address(const Run& run, const Slot& slot, unsigned device, std::uint64_t file_offset) {
  std::byte* memory = run.settings.path == Path::direct ? run.staging(device, slot.index) : slot.memory.get();
  return memory + (file_offset - round_down(run.schedule.windows[slot.window].begin, read_alignment));
}

}  // namespace fst
