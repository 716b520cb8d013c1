#include "pipeline/delivery.hpp"

#include <algorithm>

#include "backends/host/host_backend.hpp"
#include "pipeline/cutting.hpp"
#include "sys/assert.hpp"

namespace fst {
namespace {

using Pieces = std::span<Piece>;

/// Points each op at its source, given where the byte at `file_offset` lies.
void bind_sources(Pieces pieces, const std::byte* address, std::uint64_t file_offset) {
  for (Piece& piece : pieces) {
    piece.op.src = address + (piece.source.offset - file_offset) + piece.lead;
    piece.op.src_pitch = piece.source.pitch;
  }
}

class Delivery {
 public:
  Delivery(const Run& run, Ledger& ledger, Slot& slot)
      : run_(run), ledger_(ledger), slot_(slot), window_(run.schedule.windows[slot.window]) {}

  std::uint64_t deliver() {
    pin();
    for (Pieces rest = slot_.pieces; !rest.empty();) {
      device_ = rest.front().device;
      const Pieces pieces =
          rest.first(std::ranges::upper_bound(rest, device_, {}, &Piece::device) - rest.begin());
      rest = rest.subspan(pieces.size());
      if (run_.settings.path == Path::bus && !window_.from_scratch && is_one_run(run_, pieces)) {
        const std::uint64_t begin = pieces.front().source.offset;
        upload(pieces.front().op.dst, {as_read(begin), pieces.back().source.end() - begin});
        continue;
      }
      bring_within_reach(pieces);
      run_.destination.keeps_outputs() ? run_ops(pieces) : pass_through(pieces);
    }
    return bytes_sent_;
  }

 private:
  [[nodiscard]] Queue& queue() const { return *slot_.queues[device_]; }
  [[nodiscard]] std::byte* staging() const { return run_.staging(device_, slot_.index); }
  [[nodiscard]] const std::byte* as_read(std::uint64_t file_offset) const {
    return read_address(run_, slot_, device_, file_offset);
  }

  /// Pinning is a load's largest fixed cost. Done for one slot at a time, it overlaps the first reads and
  /// copies.
  void pin() {
    if (slot_.pinned || slot_.memory_bytes == 0 || run_.settings.path == Path::host) return;
    // The driver would fault the pages beyond the window in while other threads wait for it.
    for (std::uint64_t at = run_.sizes.window_bytes; at < slot_.memory_bytes; at += 4 * KiB)
      slot_.memory.get()[at] = std::byte{0};
    slot_.pinned = run_.devices.front()->pin({slot_.memory.get(), slot_.memory_bytes});
  }

  /// Puts the pieces' bytes where the device can read them, and points the ops there.
  void bring_within_reach(Pieces pieces) {
    if (window_.from_scratch) {
      for (Piece& piece : pieces)
        bind_sources({&piece, 1}, run_.scratch(device_) + piece.in_scratch, piece.source.offset);
    } else if (run_.settings.path == Path::bus) {
      stage(pieces);
    } else {
      bind_sources(pieces, as_read(window_.begin), window_.begin);
    }
  }

  void stage(Pieces pieces) {
    Range sent = window_.range();
    if (run_.sizes.gather_bytes > 0) {
      sent = {pieces.front().source.offset, 0};
      std::uint64_t kept = 0;
      for (std::size_t i = 0; i < pieces.size(); ++i) {
        sent.end = std::max(sent.end, pieces[i].source.end());
        if (i == 0 || pieces[i].source != pieces[i - 1].source) kept += pieces[i].source.bytes();
      }
      if (kept < sent.size()) return gather(pieces, kept);
    }
    bind_sources(pieces, staging(), sent.begin);
    upload_to_staging({as_read(sent.begin), sent.size()});
  }

  /// Packs the bytes that this device keeps side by side, so that only they cross the bus.
  void gather(Pieces pieces, std::uint64_t bytes) {
    if (gathered_bytes_ + bytes > run_.sizes.gather_bytes) {  // rare: several devices keep the same bytes
      for (const auto& each : slot_.queues) each->finish();
      gathered_bytes_ = 0;
    }
    std::byte* gathered = slot_.memory.get() + run_.sizes.window_bytes + gathered_bytes_;
    gathered_bytes_ += bytes;
    FST_ASSERT(gathered_bytes_ <= run_.sizes.gather_bytes);
    std::uint64_t at = 0;
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      const Extent& source = pieces[i].source;
      if (i == 0 || source != pieces[i - 1].source) {
        if (i > 0) at += pieces[i - 1].source.bytes();
        run_on_host({as_read(source.offset), gathered + at, source.pitch, source.row_bytes,
                     static_cast<std::uint32_t>(source.rows), static_cast<std::uint32_t>(source.row_bytes)});
      }
      pieces[i].op.src = staging() + at + pieces[i].lead;
      pieces[i].op.src_pitch = source.row_bytes;
    }
    upload_to_staging({gathered, bytes});
  }

  void upload(std::byte* to, std::span<const std::byte> host) {
    queue().upload(to, host.data(), host.size());
    bytes_sent_ += host.size();
  }

  void upload_to_staging(std::span<const std::byte> host) {
    FST_ASSERT(host.size() <= run_.sizes.staging_bytes);
    upload(staging(), host);
    ledger_.enter_upload(slot_, device_, host, staging());
  }

  void run_ops(Pieces pieces) {
    std::vector<Op> ops;
    ops.reserve(pieces.size());
    for (const Piece& piece : pieces) {
      if (!stays_where_read(run_, slot_, piece)) ops.push_back(piece.op);
    }
    queue().run(ops);
    ledger_.enter_ops(slot_, pieces);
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
        if (stays_where_read(run_, slot_, piece)) {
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
      std::byte* downloaded = slot_.memory.get() + run_.sizes.window_bytes + run_.sizes.gather_bytes;
      queue().download(downloaded, data, target.bytes());
      queue().finish();
      data = downloaded;
    }
    sink->write({*piece.output, data, target.rows, target.row_bytes, target.offset, target.pitch});
  }

  const Run& run_;
  Ledger& ledger_;
  Slot& slot_;
  const Window& window_;
  unsigned device_ = 0;  ///< whose pieces are in hand
  std::uint64_t gathered_bytes_ = 0;
  std::uint64_t bytes_sent_ = 0;
};

}  // namespace

std::uint64_t deliver(const Run& run, Ledger& ledger, Slot& slot) {
  return Delivery(run, ledger, slot).deliver();
}

}  // namespace fst
