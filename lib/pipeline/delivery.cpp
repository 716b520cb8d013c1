#include "pipeline/delivery.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "backends/host/crc.hpp"
#include "backends/host/host_backend.hpp"

namespace fst {
namespace {

bool is_one_run(const Piece& piece) { return piece.op.is_byte_copy() && piece.source.contiguous(); }

/// Points each op at its source, given where the byte at `file_offset` lies.
void bind_sources(std::span<Piece> pieces, const std::byte* address, std::uint64_t file_offset) {
  for (Piece& piece : pieces) {
    piece.op.src = address + (piece.source.offset - file_offset) + piece.lead;
    piece.op.src_pitch = piece.source.pitch;
  }
}

}  // namespace

Delivery::Delivery(Job& job, unsigned worker, const std::vector<std::unique_ptr<Queue>>& queues,
                   std::byte* download)
    : job_(job), worker_(worker), queues_(queues), download_(download), inspection_(job) {
  for (unsigned device = 0; job.settings.gds != nullptr && device < job.devices.size(); ++device) {
    job.devices[device]->make_current();
    gds_buffers_.push_back(job.settings.gds->register_buffer({lane(device), job.map.staging_bytes}));
  }
}

const std::byte* Delivery::on_host(std::uint64_t file_offset) const {
  return slot_->data + (file_offset - job_.schedule.steps[slot_->step].begin);
}

std::byte* Delivery::lane(unsigned device) const {
  return job_.workspaces[device].lanes + (worker_ * job_.map.lane_bytes());
}

bool Delivery::is_predicted(const Piece& piece) const {
  return piece.output && job_.schedule.spots[*piece.output].copied;
}

std::byte* Delivery::place_to_read_into(const Slot& slot) const {
  if (!job_.on_host() || job_.settings.stream) return nullptr;
  std::byte* start = nullptr;
  std::uint64_t covered = 0;
  const Step& step = job_.schedule.steps[slot.step];
  for (const Piece& piece : slot.pieces) {
    if (!piece.output || !is_one_run(piece) || piece.source.offset != step.begin + covered) return nullptr;
    const Extent target = in_memory(job_.layout.outputs[*piece.output], piece.target);
    std::byte* address = job_.memory_of(*piece.output) + target.offset;
    if (start == nullptr) start = address;
    if (!target.contiguous() || address != start + covered) return nullptr;
    covered += target.bytes();
  }
  return covered == step.bytes() ? start : nullptr;
}

void Delivery::deliver(Slot& slot) {
  slot_ = &slot;
  slot.busy_devices = packed_bytes_ = 0;
  const Step& step = job_.schedule.steps[slot.step];
  for (Pieces rest = slot.pieces; !rest.empty();) {
    const unsigned device = rest.front().device;
    const Pieces pieces =
        rest.first(std::ranges::upper_bound(rest, device, {}, &Piece::device) - rest.begin());
    rest = rest.subspan(pieces.size());

    bind_targets(pieces);
    if (!upload_in_place(pieces)) {
      if (step.from_hold) {
        const std::uint32_t source = job_.schedule.sources[step.first_source];
        bind_sources(pieces, job_.workspaces[device].scratch + job_.schedule.hold(source)->offset,
                     job_.catalog.tensors[source].offset);
      } else if (job_.on_host()) {
        bind_sources(pieces, slot.data, step.begin);
      } else {
        stage(pieces);
      }
      job_.settings.stream ? stream(pieces) : run(pieces);
    }
    queues_[device]->mark(slot.fence);
    slot.busy_devices |= 1ULL << device;
  }
  if (job_.settings.checksums && slot.data != nullptr) sum_what_was_read();  // while the copies are under way
}

void Delivery::wait_for(const Slot& slot) {
  for (unsigned device = 0; device < queues_.size(); ++device) {
    if ((slot.busy_devices >> device & 1) != 0) queues_[device]->wait(slot.fence);
  }
}

void Delivery::sum_what_was_read() {
  const Step& step = job_.schedule.steps[slot_->step];
  const Piece* previous = nullptr;
  std::uint32_t linear = 0;
  for (const Piece& piece : slot_->pieces) {
    const bool one_copy = job_.on_host() && (!is_predicted(piece) || piece.op.src == piece.op.dst);
    if (one_copy && !job_.had_one_copy) job_.had_one_copy = true;
    if (!is_predicted(piece)) continue;
    Region region = region_of(job_.layout.outputs[*piece.output], piece.target, on_host(piece.source.offset),
                              piece.source.pitch);
    const std::uint64_t bytes_after = std::exchange(region.bytes_after, 0);
    // Ranks that share bytes share their CRC.
    if (previous == nullptr || previous->source != piece.source ||
        previous->target.pitch != piece.target.pitch) {
      linear = crc_term(region);
    }
    previous = &piece;
    const std::uint32_t term = crc_shift(crc_powers(), linear, bytes_after);
    job_.expected_by_output[*piece.output] ^= term;
    if (one_copy) std::atomic_ref(job_.tally_of(*piece.output)->crc) ^= term;  // this is the destination
  }
  for (const std::uint32_t index : job_.schedule.sources_of(step)) {
    const SourceTensor& source = job_.catalog.tensors[index];
    if (!source.stored_crc || whole_copy_of(job_.layout, job_.schedule, source, index)) continue;
    const std::uint64_t begin = std::max(step.begin, source.offset);
    const std::uint64_t end = std::min(step.end, source.offset + source.bytes);
    job_.read_by_source[index] ^= crc_term({.data = on_host(begin),
                                            .row_bytes = end - begin,
                                            .bytes_after = source.offset + source.bytes - end});
  }
}

void Delivery::bind_targets(Pieces pieces) const {
  for (Piece& piece : pieces) {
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

/// The common case needs no kernel: the bytes are one run in the file and one run on the device.
bool Delivery::upload_in_place(Pieces pieces) {
  if (job_.inspects_pieces() || slot_->data == nullptr) return false;
  static const bool x_stage = getenv("X_STAGE") != nullptr;
  if (x_stage) return false;
  const Piece& first = pieces.front();
  std::uint64_t bytes = 0;
  for (const Piece& piece : pieces) {
    const bool dense = piece.op.rows == 1 || piece.op.dst_pitch == piece.op.cols;
    if (!is_predicted(piece) || !is_one_run(piece) || !dense) return false;
    if (piece.source.offset != first.source.offset + bytes || piece.op.dst != first.op.dst + bytes)
      return false;
    // Arenas can be neighbours, but one copy may not span two allocations.
    if (job_.schedule.spots[*piece.output].arena != job_.schedule.spots[*first.output].arena) return false;
    bytes += piece.source.bytes();
  }
  queues_[first.device]->upload(first.op.dst, on_host(first.source.offset), bytes);
  job_.bytes_sent += bytes;
  return true;
}

/// Brings the pieces' sources into this worker's lane, which the queue's order keeps safe to reuse.
void Delivery::stage(Pieces pieces) {
  const std::uint64_t begin = pieces.front().source.offset;
  std::uint64_t end = 0;
  std::uint64_t kept = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    end = std::max(end, pieces[i].source.end());
    if (i == 0 || pieces[i].source != pieces[i - 1].source) kept += pieces[i].source.bytes();
  }
  if (job_.settings.gds != nullptr) return read_with_gds(pieces, begin, end);
  if (kept < end - begin && job_.map.pack_bytes > 0) return gather(pieces, kept);
  bind_sources(pieces, lane(pieces.front().device), begin);
  send(pieces.front().device, pieces, on_host(begin), end - begin);
}

void Delivery::gather(Pieces pieces, std::uint64_t bytes) {
  if (packed_bytes_ + bytes > job_.map.pack_bytes) {  // rare: several devices keep the same bytes
    wait_for(*slot_);
    packed_bytes_ = 0;
  }
  const unsigned device = pieces.front().device;
  std::byte* pack = slot_->pack + packed_bytes_;
  packed_bytes_ += bytes;
  std::uint64_t at = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const Extent& source = pieces[i].source;
    if (i > 0 && source != pieces[i - 1].source) at += pieces[i - 1].source.bytes();
    if (i == 0 || source != pieces[i - 1].source) {
      run_on_host({on_host(source.offset), pack + at, source.pitch, source.row_bytes,
                   static_cast<std::uint32_t>(source.rows), static_cast<std::uint32_t>(source.row_bytes)});
    }
    pieces[i].op.src = lane(device) + at + pieces[i].lead;
    pieces[i].op.src_pitch = source.row_bytes;
  }
  send(device, pieces, pack, bytes);
}

void Delivery::send(unsigned device, Pieces pieces, const std::byte* host, std::uint64_t bytes) {
  Queue& queue = *queues_[device];
  queue.upload(lane(device), host, bytes);
  job_.bytes_sent += bytes;
  // A converted tensor's CRC says nothing of what was read, so those bytes are checked as they arrive.
  if (!job_.settings.checksums ||
      std::ranges::all_of(pieces, [&](const Piece& piece) { return is_predicted(piece); }))
    return;
  queue.checksum(std::array{Region{
      .data = lane(device), .row_bytes = bytes, .sum = job_.workspaces[device].arrivals + slot_->step}});
  job_.expected_arrivals[(slot_->step * job_.devices.size()) + device] = crc_extend(0, {host, bytes});
}

void Delivery::read_with_gds(Pieces pieces, std::uint64_t begin, std::uint64_t end) {
  const unsigned device = pieces.front().device;
  OpenFile& file = *slot_->file;
  const int direct = job_.settings.direct == Direct::off ? -1 : file.direct_descriptor();
  job_.devices[device]->make_current();
  gds_handle_ =
      job_.settings.gds->register_file(slot_->file, direct >= 0 ? direct : file.file().descriptor());
  begin = round_down(begin, read_alignment);
  queues_[device]->finish();  // this read is outside the queue's order
  const std::uint64_t wanted = std::min(round_up(end, read_alignment), file.size()) - begin;
  const std::int64_t got = job_.settings.gds->read(gds_handle_.get(), begin, {lane(device), wanted});
  if (got < 0) fail_read(file.file().path(), begin, static_cast<int>(-got));
  if (begin + got < end) fail_read(file.file().path(), begin + got, 0);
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
      if (is_predicted(piece) && is_one_run(piece)) {
        piece.op.dst = const_cast<std::byte*>(piece.op.src);  // it is fine where it is
        continue;
      }
      if (used + piece.target.bytes() > job_.map.output_bytes) break;
      piece.op.dst = buffer + used;
      used += round_up(piece.target.bytes(), sizeof(double));
    }
    run(pieces.first(count));
    if (job_.sink != nullptr)
      std::ranges::for_each(pieces.first(count), [&](const Piece& piece) { hand_to_sink(piece); });
    pieces = pieces.subspan(count);
  }
}

void Delivery::run(Pieces pieces) {
  Queue& queue = *queues_[pieces.front().device];
  ops_.clear();
  for (const Piece& piece : pieces) {
    const bool moves = piece.op.src != piece.op.dst;
    if (moves) ops_.push_back(piece.op);
    if (piece.output && job_.inspects_pieces()) {
      const bool summed_as_read = !moves && job_.on_host() && is_predicted(piece);
      inspection_.add(*piece.output, piece.target, piece.op.dst, piece.op.dst_pitch, !summed_as_read);
    }
  }
  queue.run(ops_);
  inspection_.submit(queue);
}

void Delivery::hand_to_sink(const Piece& piece) {
  if (!piece.output) return;
  const std::byte* data = piece.op.dst;
  if (!job_.on_host()) {
    queues_[piece.device]->download(download_, data, piece.target.bytes());
    queues_[piece.device]->finish();
    data = download_;
  }
  job_.sink->write({*piece.output, data, piece.target.rows, piece.target.row_bytes, piece.target.offset,
                    piece.target.pitch});
}

}  // namespace fst
