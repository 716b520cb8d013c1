#include "io/in_order.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <fstream>
#include <utility>

#include "io/open_file.hpp"
#include "sys/cancel.hpp"
#include "sys/roll_call.hpp"
#include "sys/stopwatch.hpp"

namespace fst {
namespace {

/// A process that brings in nothing for this long may have been stopped, and is no longer waited for.
constexpr double seconds_of_patience = 2;

/// The kernel's read-ahead has several requests at the mount at once. A busy mount then takes them out of
/// order, and each new download that this starts delays the next ones in turn. So the read-ahead is turned
/// off, and no more is read at once than one request holds, unless someone has raised it for this mount.
std::uint64_t choose_request_bytes(const File& file) {
  constexpr std::uint64_t usual_bytes = 128 * KiB;
  const std::uint64_t device = file.identity().device;
  std::uint64_t ahead_kib = 0;
  std::ifstream(fmt::format("/sys/class/bdi/{}:{}/read_ahead_kb", major(device), minor(device))) >> ahead_kib;
  const bool is_tuned = ahead_kib * KiB > usual_bytes;
  posix_fadvise(file.descriptor(), 0, 0, is_tuned ? POSIX_FADV_SEQUENTIAL : POSIX_FADV_RANDOM);
  return is_tuned ? MiB : usual_bytes;
}

}  // namespace

/// A mutex would let a thread overtake those that are waiting.
std::promise<void> InOrder::take_turn() {
  std::promise<void> turn;
  std::unique_lock lock(mutex_);
  const std::future<void> before = std::exchange(last_turn_, turn.get_future());
  lock.unlock();
  if (before.valid()) before.wait();
  return turn;
}

void InOrder::read(Range range, std::byte* into, bool shared) {
  const std::promise<void> turn = take_turn();
  const bool is_near =
      end_ && range.begin <= *end_ + longest_gap_read && *end_ <= range.end + longest_gap_read;
  if (shared && file_.resident_bytes(range)) {
    for (auto at = round_down(range.begin, shared_block_bytes); at < range.end; at += shared_block_bytes)
      share_block(at);
  } else if (is_near) {
    // The gap may also be the range of a thread that was held up, which will then find it in the cache.
    read_into_cache({*end_, range.begin});
  }
  read_in_requests(range.begin, {into, range.size()});
  end_ = is_near ? std::max(*end_, range.end) : range.end;
}

void InOrder::read_in_requests(std::uint64_t offset, std::span<std::byte> into) {
  if (request_bytes_ == 0) request_bytes_ = choose_request_bytes(file_.file());
  while (!into.empty()) {
    check_cancelled();  // a slow mount takes seconds for the reads that are waiting their turn
    const std::size_t bytes =
        std::min<std::uint64_t>(into.size(), request_bytes_ - (offset % request_bytes_));
    file_.file().read(offset, into.first(bytes));
    into = into.subspan(bytes);
    offset += bytes;
  }
}

void InOrder::read_into_cache(Range range) {
  for (std::uint64_t at = range.begin; at < range.end; at += MiB) {
    const Range piece{at, std::min(at + MiB, range.end)};
    if (file_.is_resident(piece)) continue;
    discarded_.resize(MiB);
    read_in_requests(at, std::span(discarded_).first(piece.size()));
  }
}

void InOrder::share_block(std::uint64_t begin) {
  // Once only, in case the cache doesn't keep it.
  if (std::exchange(shared_begin_, begin) == begin) return;
  const Range block{begin, std::min(begin + shared_block_bytes, file_.size())};
  const FileIdentity identity = file_.file().identity();
  const std::string topic = fmt::format("block {} {} {}", identity.device, identity.inode, begin);
  std::optional<File> seat;
  std::optional<std::uint64_t> resident;
  Stopwatch idle;
  while (!(seat = take_only_seat(topic)) && idle.seconds() < seconds_of_patience) {
    sleep_unless_cancelled(0.005);
    if (const auto now = file_.resident_bytes(block); std::exchange(resident, now) != now) idle = {};
  }
  read_into_cache(block);
}

}  // namespace fst
