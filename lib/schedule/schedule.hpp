// The second half of a plan: the windows of the files that fill the outputs. Like the layout it does no I/O,
// and it has no addresses. Its size follows the layout's, however large the catalog is.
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

/// A window takes no further source beyond this. A rectangle needs some 400 bytes while its window is open,
/// which is far more than the bytes of a tiny one.
constexpr std::uint64_t most_rects_a_window = 4096;

/// The way that an output's bytes take.
struct Route {
  std::uint32_t tally = 0;       ///< index among its device's tallies
  std::uint16_t rank_index = 0;  ///< in Layout::ranks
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

/// A source tensor that the layout needs.
struct Input {
  std::uint32_t source = 0;      ///< index in Catalog::tensors
  std::uint32_t first_rect = 0;  ///< range in Schedule::rects
  std::uint32_t rect_count = 0;
  std::uint32_t scratch_copy = no_scratch_copy;  ///< index in Schedule::scratch_copies
};

constexpr std::uint64_t every_device = ~std::uint64_t{0};

/// A window of a file, cut between elements, and the work on the sources in it.
struct Window {
  std::uint32_t file = 0;
  std::uint64_t begin = 0;  ///< counted as SourceTensor::offset is
  std::uint64_t end = 0;
  Range stored;  ///< the bytes of the file that hold those; other than them only if it is packed
  std::uint32_t first_source = 0;  ///< range in Schedule::sources
  std::uint32_t source_count = 0;
  /// Range in Schedule::stretches. Only a window that is gathered or packed has more than one.
  std::uint32_t first_stretch = 0;
  std::uint32_t stretch_count = 0;
  std::uint64_t devices = every_device;  ///< a bit for each that may have work in it
  std::uint32_t after = 0;               ///< its ops wait until this many of the first windows are complete
  bool converts = false;                 ///< some of its bytes go elsewhere than unchanged into an output
  bool from_scratch = false;             ///< nothing is read: the window's bytes are in scratch memory
  bool packed = false;                   ///< it is read as frames

  [[nodiscard]] std::uint64_t bytes() const { return end - begin; }
  [[nodiscard]] Range range() const { return {begin, end}; }
  [[nodiscard]] bool concerns(unsigned device) const { return (devices >> device & 1) != 0; }
};

struct ScheduleLimits {
  std::uint64_t window_bytes = MiB;
  std::uint64_t scratch_window_bytes = MiB;  ///< of a window that converts from scratch memory
  /// Scratch memory for a round's scales, or beyond the largest weight in the ring so that reading needn't
  /// wait.
  std::uint64_t scratch_slack_bytes = 0;
  /// The bytes that a device keeps are gathered side by side as they are read. `window_bytes` then limits
  /// those of each device, and a window covers as much of the file as it takes to find them.
  bool gathers = false;
  /// Where files are packed: the most that a window may take of its file. `window_bytes` counts unpacked
  /// bytes.
  std::uint64_t stored_bytes = UINT64_MAX;
  bool keeps_file_order = false;  ///< the windows are not interleaved

  bool operator==(const ScheduleLimits&) const = default;
};

struct Schedule {
  ScheduleLimits limits;
  std::vector<Route> routes;                ///< by output
  std::vector<std::uint32_t> tally_counts;  ///< by device

  std::vector<Input> inputs;         ///< in the catalog's order
  std::vector<std::uint32_t> rects;  ///< indices in Layout::rects, by input
  /// Only if an input has very many rectangles, which are then in file order. For each entry of `rects`:
  /// where it begins in the file, and the furthest end of it and of the input's earlier ones.
  std::vector<Range> rect_reach;
  std::vector<ScratchCopy> scratch_copies;
  /// Sources are read in rounds, whose scales take turns in the same memory. These are the rounds' ends.
  std::vector<std::uint32_t> round_ends;
  std::uint64_t peaks_bytes = 0;  ///< the start of scratch memory, which must begin as zeros
  std::uint64_t scratch_bytes = 0;

  std::vector<std::uint32_t> sources;  ///< indices in Catalog::tensors of those that are read
  std::vector<Window> windows;
  std::vector<Range> stretches;  ///< the parts of the files that the windows read
  std::uint64_t bytes_to_read = 0;
  std::uint64_t largest_read = 0;      ///< of a window, or a stretch that is gathered; aligned at both ends
  std::uint64_t largest_unpacked = 0;  ///< of one window's frames
  std::uint64_t largest_gathered = 0;  ///< a bound on what one device keeps of a window, if that is gathered
  std::uint64_t largest_piece = 0;     ///< a bound on the bytes that one op writes

  [[nodiscard]] unsigned device_count() const { return tally_counts.size(); }

  /// The index in `inputs` of a source that the layout needs.
  [[nodiscard]] std::size_t input_of(std::uint32_t source) const;

  [[nodiscard]] std::span<const std::uint32_t> rects_from(std::uint32_t source) const {
    const Input& input = inputs[input_of(source)];
    return std::span(rects).subspan(input.first_rect, input.rect_count);
  }

  /// Those of them that read from a range of the file, and perhaps others.
  [[nodiscard]] std::span<const std::uint32_t> rects_near(std::uint32_t source, Range range) const;

  [[nodiscard]] std::span<const std::uint32_t> sources_of(const Window& window) const {
    return std::span(sources).subspan(window.first_source, window.source_count);
  }
  [[nodiscard]] std::span<const Range> stretches_of(const Window& window) const {
    return std::span(stretches).subspan(window.first_stretch, window.stretch_count);
  }
  [[nodiscard]] const ScratchCopy* scratch_copy(std::uint32_t source) const {
    const std::uint32_t index =
        scratch_copies.empty() ? no_scratch_copy : inputs[input_of(source)].scratch_copy;
    return index == no_scratch_copy ? nullptr : &scratch_copies[index];
  }
};

/// Ranks are dealt out to the devices in turn.
constexpr unsigned device_of_rank(std::size_t rank_index, std::size_t device_count) {
  return rank_index % device_count;
}

Schedule make_schedule(const Catalog& catalog, const Layout& layout, unsigned device_count,
                       const ScheduleLimits& limits);

/// An output that is this source's bytes and nothing else, so that their checksums are the same.
std::optional<std::uint32_t> whole_copy_of(const Layout& layout, const Schedule& schedule,
                                           const SourceTensor& source, std::uint32_t index);

/// For each output, how many of the first windows must be complete before it is.
std::vector<std::uint32_t> windows_to_complete(const Layout& layout, const Schedule& schedule);

}  // namespace fst
