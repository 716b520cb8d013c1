// The second half of a plan: where each output lies, and the windows that fill them. Pure, like the layout.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "plan/layout.hpp"
#include "sys/numbers.hpp"

namespace fst {

constexpr std::uint64_t tensor_alignment = 256;
constexpr std::uint64_t read_alignment = 4 * KiB;  ///< what O_DIRECT asks at most of common file systems
/// For a disk, reading across a smaller gap costs less than another request.
constexpr std::uint64_t smallest_gap_skipped = 32 * KiB;

/// Where an output lies.
struct Route {
  std::uint64_t offset = 0;  ///< in its arena
  std::uint32_t tally = 0;   ///< index among its device's tallies
  std::uint16_t arena = 0;   ///< index in Layout::ranks
  std::uint8_t device = 0;
  bool copied = false;  ///< its bytes are the file's, so the CRC of what was read predicts its own
};

/// A source tensor that is copied whole into a device's scratch memory: scales to dequantise with, or a
/// weight whose peaks must be known before any of it is quantised. The offsets are the same on every device.
struct ScratchCopy {
  std::uint64_t offset = 0;
  std::uint64_t peaks_offset = 0;
  std::uint64_t devices = 0;  ///< a bit each
  bool for_peaks = false;
};

constexpr std::uint32_t no_scratch_copy = std::numeric_limits<std::uint32_t>::max();

/// A window of a file, cut between elements, and the work on the sources in it.
struct Window {
  std::uint32_t file = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::uint32_t first_source = 0;  ///< range in Schedule::sources
  std::uint32_t source_count = 0;
  std::uint32_t after = 0;    ///< its ops wait until this many of the first windows are complete
  bool converts = false;      ///< some of its bytes go elsewhere than unchanged into an output
  bool from_scratch = false;  ///< nothing is read: the window's bytes are in scratch memory

  [[nodiscard]] std::uint64_t bytes() const { return end - begin; }
};

struct ScheduleLimits {
  std::uint64_t window_bytes = MiB;
  std::uint64_t scratch_window_bytes = MiB;  ///< of a window that converts from scratch memory
  /// Scratch memory for a round's scales, or beyond the largest held weight so that reading needn't wait.
  std::uint64_t scratch_slack_bytes = 0;
};

struct Schedule {
  std::vector<Route> routes;                ///< by output
  std::vector<std::uint64_t> arena_bytes;   ///< by rank
  std::vector<unsigned> device_of_arena;    ///< by rank
  std::vector<std::uint32_t> tally_counts;  ///< by device

  std::vector<std::uint32_t> rects;            ///< indices in Layout::rects, by source
  std::vector<std::uint32_t> rects_begin;      ///< by source, and one more
  std::vector<std::uint32_t> scratch_copy_of;  ///< by source: index in `holds`, or no_scratch_copy
  std::vector<ScratchCopy> scratch_copies;
  /// Sources are read in rounds, whose scales take turns in the same memory. These are the rounds' ends.
  std::vector<std::uint32_t> round_ends;
  std::uint64_t peaks_bytes = 0;  ///< the start of scratch memory, which must begin as zeros
  std::uint64_t scratch_bytes = 0;

  std::vector<std::uint32_t> sources;  ///< indices in Catalog::tensors of those that are read
  std::vector<Window> windows;
  std::uint64_t bytes_to_read = 0;
  std::uint64_t largest_read = 0;   ///< with alignment at both ends
  std::uint64_t largest_piece = 0;  ///< a bound on the bytes that one op writes

  [[nodiscard]] std::span<const std::uint32_t> rects_from(std::uint32_t source) const {
    return std::span(rects).subspan(rects_begin[source], rects_begin[source + 1] - rects_begin[source]);
  }
  [[nodiscard]] std::span<const std::uint32_t> sources_of(const Window& window) const {
    return std::span(sources).subspan(window.first_source, window.source_count);
  }
  [[nodiscard]] const ScratchCopy* scratch_copy(std::uint32_t source) const {
    return scratch_copy_of[source] == no_scratch_copy ? nullptr : &scratch_copies[scratch_copy_of[source]];
  }
};

/// Layout::ranks[i] goes to device i modulo `device_count`.
Schedule make_schedule(const Catalog& catalog, const Layout& layout, unsigned device_count,
                       const ScheduleLimits& limits);

/// An output that is this source's bytes and nothing else, so that their checksums are the same.
std::optional<std::uint32_t> whole_copy_of(const Layout& layout, const Schedule& schedule,
                                           const SourceTensor& source, std::uint32_t index);

/// For each output, how many of the first windows must be complete before it is.
std::vector<std::uint32_t> windows_to_complete(const Layout& layout, const Schedule& schedule);

}  // namespace fst
