// The second half of a plan: where each output lies, and the steps that fill them. Pure, like the layout.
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
constexpr unsigned device_limit = 64;

/// Where an output lies.
struct Spot {
  std::uint64_t offset = 0;  ///< in its arena
  std::uint32_t tally = 0;   ///< index among its device's tallies
  std::uint16_t arena = 0;   ///< index in Layout::ranks
  std::uint8_t device = 0;
  bool copied = false;  ///< its bytes are the file's, so the CRC of what was read predicts its own
};

/// A source tensor that is copied whole into a device's scratch memory: scales to dequantise with, or a
/// weight whose peaks must be known before any of it is quantised. The offsets are the same on every device.
struct Hold {
  std::uint64_t offset = 0;
  std::uint64_t peaks_offset = 0;
  std::uint64_t devices = 0;  ///< a bit each
  bool for_peaks = false;
};

constexpr std::uint32_t not_held = std::numeric_limits<std::uint32_t>::max();

/// A window of a file, cut between elements, and the work on the sources in it.
struct Step {
  std::uint32_t file = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::uint32_t first_source = 0;  ///< range in Schedule::sources
  std::uint32_t source_count = 0;
  std::uint32_t after = 0;  ///< its ops wait until this many of the first steps are complete
  bool converts = false;    ///< some of its bytes go elsewhere than unchanged into an output
  bool from_hold = false;   ///< nothing is read: the window's bytes are in scratch memory

  [[nodiscard]] std::uint64_t bytes() const { return end - begin; }
};

struct ScheduleLimits {
  std::uint64_t window_bytes = MiB;
  std::uint64_t hold_window_bytes = MiB;  ///< of a step that converts from scratch memory
  /// Scratch memory for a round's scales, or beyond the largest held weight so that reading needn't wait.
  std::uint64_t hold_slack_bytes = 0;
};

struct Schedule {
  std::vector<Spot> spots;                  ///< by output
  std::vector<std::uint64_t> arena_bytes;   ///< by rank
  std::vector<unsigned> device_of_arena;    ///< by rank
  std::vector<std::uint32_t> tally_counts;  ///< by device

  std::vector<std::uint32_t> parts;        ///< indices in Layout::parts, by source
  std::vector<std::uint32_t> parts_begin;  ///< by source, and one more
  std::vector<std::uint32_t> hold_of;      ///< by source: index in `holds`, or not_held
  std::vector<Hold> holds;
  /// Sources are read in rounds, whose scales take turns in the same memory. These are the rounds' ends.
  std::vector<std::uint32_t> round_ends;
  std::uint64_t peaks_bytes = 0;  ///< the start of scratch memory, which must begin as zeros
  std::uint64_t scratch_bytes = 0;

  std::vector<std::uint32_t> sources;  ///< indices in Catalog::tensors of those that are read
  std::vector<Step> steps;
  std::uint64_t bytes_to_read = 0;
  std::uint64_t largest_read = 0;   ///< with alignment at both ends
  std::uint64_t largest_piece = 0;  ///< a bound on the bytes that one op writes

  [[nodiscard]] std::span<const std::uint32_t> parts_from(std::uint32_t source) const {
    return std::span(parts).subspan(parts_begin[source], parts_begin[source + 1] - parts_begin[source]);
  }
  [[nodiscard]] std::span<const std::uint32_t> sources_of(const Step& step) const {
    return std::span(sources).subspan(step.first_source, step.source_count);
  }
  [[nodiscard]] const Hold* hold(std::uint32_t source) const {
    return hold_of[source] == not_held ? nullptr : &holds[hold_of[source]];
  }
};

/// Layout::ranks[i] goes to device i modulo `device_count`.
Schedule make_schedule(const Catalog& catalog, const Layout& layout, unsigned device_count,
                       const ScheduleLimits& limits);

/// An output that is this source's bytes and nothing else, so that their checksums are the same.
std::optional<std::uint32_t> whole_copy_of(const Layout& layout, const Schedule& schedule,
                                           const SourceTensor& source, std::uint32_t index);

/// For each output, how many of the first steps must be complete before it is.
std::vector<std::uint32_t> steps_to_complete(const Layout& layout, const Schedule& schedule);

}  // namespace fst
