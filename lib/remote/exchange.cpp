#include "remote/exchange.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <climits>
#include <cstring>

#include "remote/blocks.hpp"
#include "remote/byte_lock.hpp"
#include "sys/cancel.hpp"
#include "sys/machine.hpp"

namespace fst {
namespace {

constexpr unsigned most_seats = 64;
constexpr unsigned slots_for_each_seat = 128 * MiB / remote_block_bytes;
constexpr unsigned most_slots = GiB / remote_block_bytes;

/// A rank whose threads have not run for so long is stopped, or has paused between two reads.
constexpr double seconds_until_ignored = 2;

/// With no byte moving for so long, the ranks are waiting for one another.
constexpr double seconds_until_stuck = 1;

/// The same in every process.
double machine_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

/// A condition variable that a killed process can't leave in a bad state. A lost wake-up only costs a moment.
class Exchange::Bell {
 public:
  [[nodiscard]] std::uint32_t rings() const { return rings_; }

  void ring(int sleepers) {
    ++rings_;
    syscall(SYS_futex, &rings_, FUTEX_WAKE, sleepers);
  }

  void wait(std::uint32_t rings_before) {
    const timespec timeout{.tv_nsec = std::chrono::nanoseconds(cancel_interval).count()};
    syscall(SYS_futex, &rings_, FUTEX_WAIT, rings_before, &timeout);
  }

 private:
  std::atomic<std::uint32_t> rings_;
};

struct Exchange::SharedSlot {
  enum class State : std::uint8_t { empty, filling, ready };

  State state;
  std::uint8_t filler;  ///< a seat
  std::uint64_t block;
  double used_at;
  std::array<std::uint16_t, most_seats> readers;  ///< by seat, the threads that are copying from it
  Bell filled;

  [[nodiscard]] bool is_in_use() const {
    return state == State::filling ||
           std::ranges::any_of(readers, [](unsigned threads) { return threads > 0; });
  }
};

/// It starts as zeros. A slot is only ever taken from a process that is dead, since one that is merely
/// stopped would go on to write or read it.
struct Exchange::Board {
  pthread_mutex_t mutex;
  std::atomic<bool> is_broken;  ///< somebody died or was stopped while holding the mutex
  std::atomic<double> progress_at;
  std::array<std::atomic<double>, most_seats> alive_at;
  Bell room;

  std::uint64_t seats;
  unsigned arrivals;
  double arrival_at;
  double roll_called_at;
  unsigned slot_limit;
  std::array<SharedSlot, most_slots> slots;
};

/// Holds the board's mutex, unless the board is broken.
class Exchange::Turn {
 public:
  explicit Turn(Exchange& exchange) : exchange_(exchange), board_(*exchange.board_) {
    if (board_.is_broken) return;
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += static_cast<time_t>(seconds_until_ignored);
    const int error = pthread_mutex_timedlock(&board_.mutex, &deadline);
    is_locked_ = error == 0 || error == EOWNERDEAD;
    if (error != 0) board_.is_broken = true;
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    if (is_locked_) pthread_mutex_unlock(&board_.mutex);
  }

  explicit operator bool() const { return is_locked_ && !board_.is_broken; }

  /// One of a slot, a bell to wait for, or neither: then the server must be asked.
  struct Choice {
    SharedSlot* slot = nullptr;
    bool must_fill = false;
    Bell* bell = nullptr;
    std::uint32_t rings = 0;
  };

  Choice choose(std::uint64_t block) {
    clear_seats_of_dead();
    const std::uint64_t others = active_seats() & ~own_bit();
    const auto holds_it = [&](const SharedSlot& slot) {
      return slot.state != SharedSlot::State::empty && slot.block == block;
    };
    if (SharedSlot* slot = std::ranges::find_if(board_.slots, holds_it); slot != board_.slots.end()) {
      if (slot->state == SharedSlot::State::ready) return start_reading(*slot, false);
      return (active_seats() >> slot->filler & 1) != 0 ? wait_for(slot->filled) : Choice{};
    }
    if (board_.seats == own_bit() && !awaits_company()) return {};
    if (SharedSlot* slot = find_room(block)) {
      slot->state = SharedSlot::State::filling;
      slot->filler = exchange_.seat_;
      slot->block = block;
      return start_reading(*slot, true);
    }
    const bool is_wanted = awaits_company() || (exchange_.wanting_seats_[block] & others) != 0;
    return is_wanted && !is_stuck() ? wait_for(board_.room) : Choice{};
  }

  void count_as_read(std::uint64_t block, std::uint64_t bytes) {
    std::uint64_t& wanted = exchange_.bytes_wanted_[block];
    wanted -= std::min(wanted, bytes);
    if (wanted == 0) exchange_.wanting_seats_[block] &= ~own_bit();
  }

  void clear_seat(unsigned seat) {
    const std::uint64_t others = ~(std::uint64_t{1} << seat);
    board_.seats &= others;
    for (std::uint64_t& seats : exchange_.wanting_seats_) seats &= others;
    for (SharedSlot& slot : board_.slots) {
      slot.readers.at(seat) = 0;
      if (slot.state == SharedSlot::State::filling && slot.filler == seat)
        slot.state = SharedSlot::State::empty;
    }
  }

  [[nodiscard]] std::uint64_t own_bit() const { return std::uint64_t{1} << exchange_.seat_; }

 private:
  Choice start_reading(SharedSlot& slot, bool must_fill) const {
    ++slot.readers.at(exchange_.seat_);
    slot.used_at = now_;
    return {&slot, must_fill};
  }

  static Choice wait_for(Bell& bell) { return {.bell = &bell, .rings = bell.rings()}; }

  void clear_seats_of_dead() {
    if (now_ < board_.roll_called_at + 0.05) return;
    board_.roll_called_at = now_;
    for (unsigned seat = 0; seat < most_seats; ++seat) {
      const bool is_anothers = seat != exchange_.seat_ && (board_.seats >> seat & 1) != 0;
      if (is_anothers && !are_locked_by_another(exchange_.meeting_->own_file(), {seat, seat + 1}))
        clear_seat(seat);
    }
  }

  [[nodiscard]] std::uint64_t active_seats() const {
    std::uint64_t active = 0;
    for (unsigned seat = 0; seat < most_seats; ++seat)
      active |= static_cast<std::uint64_t>(now_ < board_.alive_at.at(seat) + seconds_until_ignored) << seat;
    return active & board_.seats;
  }

  [[nodiscard]] bool awaits_company() const {
    const Company& company = exchange_.company_;
    return board_.arrivals < company.expected && now_ < board_.arrival_at + company.grace_seconds;
  }

  [[nodiscard]] bool is_stuck() const {
    return !awaits_company() && now_ > board_.progress_at + seconds_until_stuck;
  }

  /// An unused slot, or the one that was used longest ago of those that nobody wants. A block that is kept
  /// for as long as possible may yet serve a rank that has not said what it wants next.
  SharedSlot* find_room(std::uint64_t block) {
    const unsigned count = std::min(board_.slot_limit, std::popcount(board_.seats) * slots_for_each_seat);
    const std::uint64_t active = active_seats();
    const bool keeps_all = awaits_company();
    const bool is_jammed = is_stuck();
    SharedSlot* oldest = nullptr;
    for (SharedSlot& slot : std::span(board_.slots).first(count)) {
      if (slot.state == SharedSlot::State::empty) return &slot;
      if (keeps_all || slot.is_in_use()) continue;
      // Ranks that read in different orders would jam again at once, unless all that is here is given up.
      if (is_jammed) exchange_.wanting_seats_[slot.block] = 0;
      // Ranks that came late must not wait for room that is held for when they have caught up.
      const bool is_far_ahead = slot.block > block + (2 * std::uint64_t{count});
      if ((exchange_.wanting_seats_[slot.block] & active) != 0 && !is_far_ahead) continue;
      if (oldest == nullptr || slot.used_at < oldest->used_at) oldest = &slot;
    }
    return oldest;
  }

  Exchange& exchange_;
  Board& board_;
  bool is_locked_ = false;
  double now_ = machine_seconds();
};

Exchange::Exchange(std::span<RemoteFile* const> files, Company company)
    : files_(files), company_(company), first_blocks_{0} {
  for (const RemoteFile* file : files) first_blocks_.push_back(first_blocks_.back() + block_count(*file));
  bytes_wanted_.resize(first_blocks_.back());
}

std::unique_ptr<Exchange> Exchange::join(std::span<RemoteFile* const> files, Company company) {
  std::string topic = fmt::format("{} {} {}", FST_VERSION, sizeof(Board), remote_block_bytes);
  for (const RemoteFile* file : files) {
    if (file->version().empty()) return nullptr;  // another process may be reading other contents
    topic += '\n' + file->identity();
  }
  std::unique_ptr<Exchange> exchange(new Exchange(files, company));
  const std::uint64_t blocks = exchange->first_blocks_.back();
  const std::uint64_t slots_start =
      round_up(sizeof(Board) + (blocks * sizeof(std::uint64_t)), huge_page_bytes);
  const std::uint64_t slots = std::min<std::uint64_t>(most_slots, blocks);
  exchange->meeting_ =
      Meeting::join(topic, slots_start + (slots * remote_block_bytes), [&](std::byte* memory) {
        auto& board = *new (memory) Board{};
        board.slot_limit = std::min(slots, available_memory() / 8 / remote_block_bytes);
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(&board.mutex, &attributes);
        pthread_mutexattr_destroy(&attributes);
      });
  if (!exchange->meeting_) return nullptr;
  std::byte* memory = exchange->meeting_->memory();
  exchange->board_ = reinterpret_cast<Board*>(memory);
  exchange->wanting_seats_ = {reinterpret_cast<std::uint64_t*>(memory + sizeof(Board)), blocks};
  exchange->slot_memory_ = memory + slots_start;
  if (exchange->take_seat()) return exchange;
  return nullptr;
}

bool Exchange::take_seat() {
  Turn turn(*this);
  if (!turn || board_->slot_limit == 0) return false;
  while (seat_ < most_seats && !try_lock_bytes(meeting_->own_file(), {seat_, seat_ + 1})) ++seat_;
  if (seat_ == most_seats) return false;
  turn.clear_seat(seat_);
  board_->seats |= turn.own_bit();
  return is_seated_ = true;
}

Exchange::~Exchange() {
  if (!is_seated_) return;
  if (Turn turn(*this); turn) turn.clear_seat(seat_);
}

void Exchange::expect(std::span<const FileRange> ranges) {
  const Turn turn(*this);
  if (!turn) return;
  std::ranges::fill(bytes_wanted_, 0);
  for (const FileRange& wanted : ranges) {
    for_each_block(wanted.range, [&](std::uint64_t block, Range part) {
      bytes_wanted_.at(first_blocks_[wanted.file] + block) += part.size();
    });
  }
  for (std::size_t block = 0; block < bytes_wanted_.size(); ++block)
    wanting_seats_[block] =
        (wanting_seats_[block] & ~turn.own_bit()) | (bytes_wanted_[block] > 0 ? turn.own_bit() : 0);
  show_life(true);
  if (std::exchange(has_arrived_, true)) return;
  ++board_->arrivals;
  board_->arrival_at = machine_seconds();
}

void Exchange::show_life(bool is_progress) {
  const double now = machine_seconds();
  board_->alive_at.at(seat_) = now;
  if (is_progress) board_->progress_at = now;
}

void Exchange::fetch(std::uint32_t file, std::uint64_t offset, std::span<std::byte> into) {
  const CancelScope while_waiting([&] { show_life(true); });
  files_[file]->read(offset, into);
}

std::uint64_t Exchange::read(std::uint32_t file, std::uint64_t offset, std::span<std::byte> into) {
  std::uint64_t shared_bytes = 0;
  for_each_block({offset, offset + into.size()}, [&](std::uint64_t block, Range part) {
    const std::span<std::byte> place = into.subspan(part.begin - offset, part.size());
    if (read_part(file, block, part, place.data())) {
      shared_bytes += part.size();
    } else {
      fetch(file, part.begin, place);
      if (Turn turn(*this); turn) turn.count_as_read(first_blocks_[file] + block, part.size());
    }
  });
  return shared_bytes;
}

/// False if the server must be asked instead.
bool Exchange::read_part(std::uint32_t file, std::uint64_t block, Range part, std::byte* into) {
  const std::uint64_t number = first_blocks_[file] + block;
  Turn::Choice choice;
  while (true) {
    show_life(false);
    if (Turn turn(*this); turn) {
      choice = turn.choose(number);
    } else {
      return false;
    }
    if (choice.slot != nullptr) break;
    if (choice.bell == nullptr) return false;
    choice.bell->wait(choice.rings);
    check_cancelled();
  }
  SharedSlot& slot = *choice.slot;
  std::byte* memory = slot_memory_ + ((&slot - board_->slots.data()) * remote_block_bytes);
  const Range whole = block_range(*files_[file], block);
  // If this throws the load is over, and clearing the seat frees the slot.
  if (choice.must_fill) {
    fetch(file, whole.begin, {memory, whole.size()});
    if (const Turn turn(*this); turn) slot.state = SharedSlot::State::ready;
    slot.filled.ring(INT_MAX);
  }
  std::memcpy(into, memory + (part.begin - whole.begin), part.size());
  show_life(true);
  bool makes_room = false;
  if (Turn turn(*this); turn) {
    --slot.readers.at(seat_);
    turn.count_as_read(number, part.size());
    makes_room = wanting_seats_[number] == 0;
  }
  if (makes_room) board_->room.ring(2);
  return true;
}

}  // namespace fst
