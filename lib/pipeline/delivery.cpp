#include "pipeline/delivery.hpp"

#include "pipeline/cutting.hpp"
#include "pipeline/unpacking.hpp"
#include "sys/assert.hpp"

namespace fst {
namespace {

using Pieces = std::span<Piece>;

class Delivery {
 public:
  Delivery(const Run& run, Ledger& ledger, const OpenWindow& open, const Portion& portion)
      : run_(run), ledger_(ledger), open_(open), portion_(portion), slot_(*portion.slot) {}

  std::uint64_t deliver() {
    ready_slots();
    if (run_.schedule.windows[open_.index].packed) return deliver_packed();
    const Pieces pieces = portion_.pieces;
    const std::span<const std::byte> upload = portion_.upload;
    if (!upload.empty() || open_.borrowed_bytes > 0) {
      const std::vector<Region> sums = ledger_.sums_on_arrival(open_, portion_, staging());
      if (sums.empty() && open_.borrowed_bytes == 0 && !pieces.empty() && is_one_run(run_, pieces))
        return upload_to_outputs();
      FST_ASSERT(open_.borrowed_bytes + upload.size() <= run_.sizes.staging_bytes);
      if (!upload.empty()) queue().upload(staging() + open_.borrowed_bytes, upload.data(), upload.size());
      queue().checksum(sums);
    }
    move_pieces();
    return upload.size();
  }

 private:
  [[nodiscard]] Queue& queue() const { return *slot_.queue; }
  [[nodiscard]] std::byte* staging() const { return run_.staging(slot_.device, slot_.index); }

  /// Pinning is a load's largest fixed cost. Done for one slot at a time, it overlaps the first reads and
  /// copies, and so does making the queues.
  void ready_slots() {
    if (!slot_.queue) slot_.queue = run_.devices[slot_.device]->make_queue();
    if (run_.gathers()) return pin(slot_, portion_.upload.size(), slot_.memory_bytes);
    if (run_.sizes.download_bytes > 0) pin(slot_, run_.sizes.window_bytes, slot_.memory_bytes);
    Slot& holder = *open_.portions.front().slot;
    if (open_.borrowed_bytes == 0) return pin(holder, run_.sizes.window_bytes, holder.memory_bytes);
    // The rest of a borrowed window takes only the start of its large slot.
    if (const std::uint64_t rest = range_read(run_, open_).size(); rest > 0)
      pin(holder, holder.memory_bytes,
          std::min(round_up(rest + read_alignment, 2 * huge_page_bytes), holder.memory_bytes));
  }

  void pin(Slot& slot, std::uint64_t bytes_in_use, std::uint64_t bytes) {
    if (slot.pinned_bytes >= bytes || run_.settings.path == Path::host) return;
    // The driver would fault the pages beyond the window in while other threads wait for it.
    const std::span memory(slot.memory.get(), slot.memory_bytes);
    touch_pages(memory.subspan(bytes_in_use));
    slot.unpin();
    slot.pinned = run_.devices[slot.device]->pin(memory.first(bytes));
    slot.pinned_bytes = bytes;
  }

  std::uint64_t upload_to_outputs() {
    const Piece& last = portion_.pieces.back();
    const Op& first = portion_.pieces.front().op;
    const std::uint64_t bytes = last.op.src + last.source.bytes() - first.src;
    queue().upload(first.dst, portion_.upload.data() + (first.src - staging()), bytes);
    return bytes;
  }

  std::uint64_t deliver_packed() {
    const std::uint64_t bytes_sent = unpack(run_, open_, portion_, ledger_.fault_of(open_, portion_));
    const std::byte* first_byte = unpacked_address(run_, open_, portion_);
    bind_sources(portion_.pieces, first_byte, run_.schedule.windows[open_.index].begin);
    queue().checksum(ledger_.sums_on_arrival(open_, portion_, first_byte));
    move_pieces();
    return bytes_sent;
  }

  void move_pieces() {
    run_.destination.keeps_outputs() ? run_ops(portion_.pieces) : pass_through(portion_.pieces);
  }

  void run_ops(Pieces pieces) {
    std::vector<Op> ops;
    ops.reserve(pieces.size());
    for (const Piece& piece : pieces) {
      if (!stays_where_read(run_, open_, piece)) ops.push_back(piece.op);
    }
    queue().run(ops);
    ledger_.enter_ops(open_, pieces, queue());
  }

  /// Where outputs are not kept, results go to the slot's own memory on the device, as many at a time as fit.
  void pass_through(Pieces pieces) {
    std::byte* results = staging() + run_.sizes.staging_bytes;
    while (!pieces.empty()) {
      std::size_t count = 0;
      for (std::uint64_t used = 0; count < pieces.size(); ++count) {
        Piece& piece = pieces[count];
        if (!piece.output) continue;
        piece.op.dst_pitch = piece.target.row_bytes;
        if (stays_where_read(run_, open_, piece)) {
          piece.op.dst = const_cast<std::byte*>(piece.op.src);
          continue;
        }
        if (used + piece.target.bytes() > run_.sizes.result_bytes) break;
        piece.op.dst = results + used;
        used += round_up(piece.target.bytes(), sizeof(double));
      }
      FST_ASSERT(count > 0);
      run_ops(pieces.first(count));
      for (const Piece& piece : pieces.first(count)) hand_to_sink(piece);
      pieces = pieces.subspan(count);
    }
  }

  void hand_to_sink(const Piece& piece) {
    Sink* sink = run_.destination.sink();
    if (!piece.output || sink == nullptr) return;
    const Extent& target = piece.target;
    const std::byte* data = piece.op.dst;
    if (run_.sizes.download_bytes > 0) {
      FST_ASSERT(target.bytes() <= run_.sizes.download_bytes);
      std::byte* downloaded = slot_.memory.get() + run_.sizes.window_bytes;
      queue().download(downloaded, data, target.bytes());
      queue().finish();
      data = downloaded;
    }
    sink->write({*piece.output, data, target.rows, target.row_bytes, target.offset, target.pitch});
  }

  const Run& run_;
  Ledger& ledger_;
  const OpenWindow& open_;
  const Portion& portion_;
  Slot& slot_;
};

}  // namespace

std::uint64_t deliver(const Run& run, Ledger& ledger, const OpenWindow& open) {
  std::uint64_t bytes_sent = 0;
  for (const Portion& portion : open.portions) {
    if (portion.has_work()) bytes_sent += Delivery(run, ledger, open, portion).deliver();
  }
  return bytes_sent;
}

}  // namespace fst
