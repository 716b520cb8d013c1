#include "pipeline/delivery.hpp"

#include <algorithm>
#include <array>

#include "backends/host/host_backend.hpp"
#include "ops/crc.hpp"

namespace fst {
namespace {

/// Points each op at its source, given where the byte at `file_offset` lies.
void bind_sources(std::span<Piece> pieces, const std::byte* address, std::uint64_t file_offset) {
  for (Piece& piece : pieces) {
    piece.op.src = address + (piece.source.offset - file_offset) + piece.lead;
    piece.op.src_pitch = piece.source.pitch;
  }
}

std::uint64_t span_of(std::span<const Piece> run) {
  return run.back().source.end() - run.front().source.offset;
}

}  // namespace

std::byte* Delivery::lane(unsigned device) const {
  return job_.workspaces[device].lanes + (slot_->index * job_.map.lane_bytes());
}

/// Makes the window's pieces, and points them at their targets.
void Delivery::cut(Slot& slot) {
  slot_ = &slot;
  cut_pieces(job_.catalog, job_.layout, job_.schedule, window(), pieces_);
  for (Piece& piece : pieces_) {
    std::byte* scratch = job_.workspaces[piece.device].scratch;
    if (piece.scales) piece.op.scales = scratch + *piece.scales;
    if (!piece.output) {
      if (piece.op.is_byte_copy()) piece.op.dst = scratch + piece.target.offset;
      continue;
    }
    piece.op.tally = job_.tally_of(*piece.output);
    if (job_.settings.stream) continue;
    const Extent target = in_memory(job_.layout.outputs[*piece.output], piece.target);
    piece.op.dst = job_.memory_of(*piece.output) + target.offset;
    piece.op.dst_pitch = target.pitch;
  }
}

/// The common case, which needs no op: one run of bytes in the file, and one in a rank's memory.
bool Delivery::is_one_run(Pieces pieces) const {
  if (job_.settings.stream) return false;
  const Piece& first = pieces.front();
  std::uint64_t bytes = 0;
  for (const Piece& piece : pieces) {
    const bool dense = piece.op.rows == 1 || piece.op.dst_pitch == piece.op.cols;
    if (!job_.is_copied(piece) || !piece.source.contiguous() || !dense) return false;
    if (piece.source.offset != first.source.offset + bytes || piece.op.dst != first.op.dst + bytes)
      return false;
    // Arenas can be neighbours, but one copy may not span two allocations.
    if (piece.rank != first.rank) return false;
    bytes += piece.source.bytes();
  }
  return true;
}

void Delivery::aim_in_place(Slot& slot) {
  if (!job_.is_host()) return;
  cut(slot);
  slot.in_place = !pieces_.empty() && is_one_run(pieces_) && span_of(pieces_) == window().bytes();
  if (slot.in_place) slot.data = pieces_.front().op.dst;
}

/// Pinning is a load's largest fixed cost. A slot at a time, it overlaps the first reads and copies.
void Delivery::pin(Slot& slot) {
  if (slot.pinned || slot.memory_bytes == 0 || job_.is_host()) return;
  // The driver would fault the pages beyond the window in while other threads wait for it.
  for (std::uint64_t at = job_.map.window_bytes; at < slot.memory_bytes; at += 4 * KiB)
    slot.memory.get()[at] = std::byte{0};
  slot.pinned = job_.devices.front()->pin({slot.memory.get(), slot.memory_bytes});
}

void Delivery::deliver(Slot& slot) {
  pin(slot);
  cut(slot);
  packed_bytes_ = 0;
  for (Pieces rest = pieces_; !rest.empty();) {
    const unsigned device = rest.front().device;
    const Pieces pieces =
        rest.first(std::ranges::upper_bound(rest, device, {}, &Piece::device) - rest.begin());
    rest = rest.subspan(pieces.size());

    if (window().from_scratch) {
      for (Piece& piece : pieces)
        bind_sources({&piece, 1}, job_.workspaces[device].scratch + piece.held, piece.source.offset);
    } else if (job_.is_host()) {
      bind_sources(pieces, slot.data, window().begin);
    } else if (slot.data != nullptr && is_one_run(pieces)) {
      slot.queues[device]->upload(pieces.front().op.dst, job_.on_host(slot, pieces.front().source.offset),
                                  span_of(pieces));
      job_.bytes_sent += span_of(pieces);
      continue;
    } else {
      stage(pieces);
    }
    job_.settings.stream ? stream(pieces) : run(pieces);
  }
}

/// Brings the pieces' sources into the slot's lane on their device.
void Delivery::stage(Pieces pieces) {
  std::uint64_t begin = pieces.front().source.offset;
  std::uint64_t end = 0;
  std::uint64_t kept = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    end = std::max(end, pieces[i].source.end());
    if (i == 0 || pieces[i].source != pieces[i - 1].source) kept += pieces[i].source.bytes();
  }
  if (job_.settings.gds != nullptr) return read_with_gds(pieces, begin, end);
  if (job_.map.pack_bytes == 0) {
    begin = window().begin;
    end = window().end;
  } else if (kept < end - begin) {
    return gather(pieces, kept);
  }
  bind_sources(pieces, lane(pieces.front().device), begin);
  send(pieces.front().device, job_.on_host(*slot_, begin), end - begin);
}

void Delivery::gather(Pieces pieces, std::uint64_t bytes) {
  if (packed_bytes_ + bytes > job_.map.pack_bytes) {  // rare: several devices keep the same bytes
    for (const auto& queue : slot_->queues) queue->finish();
    packed_bytes_ = 0;
  }
  const unsigned device = pieces.front().device;
  std::byte* pack = slot_->memory.get() + job_.map.window_bytes + packed_bytes_;
  packed_bytes_ += bytes;
  std::uint64_t at = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const Extent& source = pieces[i].source;
    if (i > 0 && source != pieces[i - 1].source) at += pieces[i - 1].source.bytes();
    if (i == 0 || source != pieces[i - 1].source) {
      run_on_host({job_.on_host(*slot_, source.offset), pack + at, source.pitch, source.row_bytes,
                   static_cast<std::uint32_t>(source.rows), static_cast<std::uint32_t>(source.row_bytes)});
    }
    pieces[i].op.src = lane(device) + at + pieces[i].lead;
    pieces[i].op.src_pitch = source.row_bytes;
  }
  send(device, pack, bytes);
}

void Delivery::send(unsigned device, const std::byte* host, std::uint64_t bytes) {
  Queue& queue = *slot_->queues[device];
  queue.upload(lane(device), host, bytes);
  job_.bytes_sent += bytes;
  // A converted tensor's CRC says nothing of what was read, so those bytes are checked as they arrive.
  if (!job_.settings.checksums || !window().converts) return;
  queue.checksum(std::array{Region{
      .data = lane(device), .row_bytes = bytes, .sum = job_.workspaces[device].arrivals + slot_->window}});
  job_.expected_arrivals[(slot_->window * job_.devices.size()) + device] =
      job_.sums_window(window()) ? slot_->window_crc : crc_extend(0, {host, bytes});
}

void Delivery::read_with_gds(Pieces pieces, std::uint64_t begin, std::uint64_t end) {
  const unsigned device = pieces.front().device;
  DeviceReader& gds = *job_.settings.gds;
  job_.devices[device]->make_current();
  std::shared_ptr<void>& buffer = slot_->gds_buffers[device];
  if (!buffer) buffer = gds.register_buffer({lane(device), job_.map.staging_bytes});
  const auto file = job_.files.open(window().file);
  const int direct = job_.settings.direct == Direct::off ? -1 : file->direct_descriptor();
  gds_handle_ = gds.register_file(file, direct >= 0 ? direct : file->file().descriptor());

  begin = round_down(begin, read_alignment);
  const std::uint64_t wanted = std::min(round_up(end, read_alignment), file->size()) - begin;
  const std::int64_t got = gds.read(gds_handle_.get(), begin, {lane(device), wanted});
  if (got < 0) fail_read(file->file().path(), begin, static_cast<int>(-got));
  if (begin + got < end) fail_read(file->file().path(), begin + got, 0);
  job_.bytes_read += got;
  job_.bytes_sent += got;
  if (direct >= 0) job_.bytes_read_direct += got;
  job_.had_one_copy = true;
  bind_sources(pieces, lane(device), begin);
}

/// With nothing resident, results go to the lane's output buffer, as many at a time as fit.
void Delivery::stream(Pieces pieces) {
  std::byte* buffer = lane(pieces.front().device) + job_.map.staging_bytes;
  while (!pieces.empty()) {
    std::size_t count = 0;
    for (std::uint64_t used = 0; count < pieces.size(); ++count) {
      Piece& piece = pieces[count];
      if (!piece.output) continue;
      piece.op.dst_pitch = piece.target.row_bytes;
      if (job_.stays_where_read(*slot_, piece)) {
        piece.op.dst = const_cast<std::byte*>(piece.op.src);
        continue;
      }
      if (used + piece.target.bytes() > job_.map.output_bytes) break;
      piece.op.dst = buffer + used;
      used += round_up(piece.target.bytes(), sizeof(double));
    }
    run(pieces.first(count));
    for (const Piece& piece : pieces.first(count)) hand_to_sink(piece);
    pieces = pieces.subspan(count);
  }
}

void Delivery::run(Pieces pieces) {
  Queue& queue = *slot_->queues[pieces.front().device];
  ops_.clear();
  for (const Piece& piece : pieces) {
    const bool stays = job_.stays_where_read(*slot_, piece);
    if (!stays) ops_.push_back(piece.op);
    inspection_.add_input_of(piece.op);
    if (job_.is_host() && (stays || !job_.is_copied(piece))) job_.had_one_copy = true;
    if (piece.output && job_.inspects_pieces()) {
      const bool summed_as_read = stays && job_.is_host();
      inspection_.add(*piece.output, piece.target, piece.op.dst, piece.op.dst_pitch, !summed_as_read);
    }
  }
  queue.run(ops_);
  inspection_.submit(queue);
}

void Delivery::hand_to_sink(const Piece& piece) {
  if (!piece.output || job_.sink == nullptr) return;
  const std::byte* data = piece.op.dst;
  if (!job_.is_host()) {
    std::byte* download = slot_->memory.get() + job_.map.window_bytes + job_.map.pack_bytes;
    slot_->queues[piece.device]->download(download, data, piece.target.bytes());
    slot_->queues[piece.device]->finish();
    data = download;
  }
  job_.sink->write({*piece.output, data, piece.target.rows, piece.target.row_bytes, piece.target.offset,
                    piece.target.pitch});
}

}  // namespace fst
