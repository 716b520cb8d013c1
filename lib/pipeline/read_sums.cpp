#include "pipeline/read_sums.hpp"

#include <algorithm>
#include <utility>

#include "ops/crc.hpp"

namespace fst {

void sum_what_was_read(Job& job, const Task& read, const std::byte* data, std::vector<Piece>& pieces) {
  Slot& slot = *read.slot;
  const Window& window = job.schedule.windows[slot.window];
  const auto address_of = [&](std::uint64_t file_offset) { return data + (file_offset - read.begin); };
  const auto term_within = [&](std::uint64_t begin, std::uint64_t end) -> std::uint32_t {
    const std::uint64_t first = std::max(begin, read.begin);
    const std::uint64_t last = std::min(end, read.end);
    if (first >= last) return 0;
    return crc_term({.data = address_of(first), .row_bytes = last - first, .bytes_after = end - last});
  };

  if (job.sums_window(window)) std::atomic_ref(slot.window_crc) ^= term_within(window.begin, window.end);

  cut_copies(job.catalog, job.layout, job.schedule, window, read.begin, read.end, pieces);
  const Piece* previous = nullptr;
  std::uint32_t linear = 0;
  for (const Piece& piece : pieces) {
    const std::uint32_t output = piece.output.value_or(0);
    Region region = region_of(job.layout.outputs[output], piece.target, address_of(piece.source.offset),
                              piece.source.pitch);
    const std::uint64_t bytes_after = std::exchange(region.bytes_after, 0);
    // Ranks that share bytes share their CRC.
    if (previous == nullptr || previous->source != piece.source ||
        previous->target.pitch != piece.target.pitch) {
      linear = crc_term(region);
    }
    previous = &piece;
    const std::uint32_t term = crc_shift(crc_powers(), linear, bytes_after);
    job.expected_by_output[output] ^= term;
    if (job.is_host() && job.stays_where_read(slot, piece))
      std::atomic_ref(job.tally_of(output)->crc) ^= term;
  }

  for (const std::uint32_t index : job.schedule.sources_of(window)) {
    const SourceTensor& source = job.catalog.tensors[index];
    if (!source.stored_crc || whole_copy_of(job.layout, job.schedule, source, index)) continue;
    job.read_by_source[index] ^= term_within(source.offset, source.offset + source.bytes);
  }
}

}  // namespace fst
