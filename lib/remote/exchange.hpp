// Lets the ranks on one machine fetch each block once between them.
//
// A rank that holds some columns of a matrix needs a little of every block of it, and a server gives no
// columns. So whoever needs a block first fetches it into shared memory, where the others find it. That
// memory is small, so each rank says which blocks it still wants, and one that is ahead waits for room.
//
// No rank depends on another. One that is dead, stopped or late is soon ignored, and whatever can't be had
// here is fetched from the server.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "remote/meeting.hpp"
#include "remote/remote_file.hpp"

namespace fst {

class Exchange {
 public:
  struct Company {
    unsigned expected = 0;     ///< processes, with this one
    double grace_seconds = 0;  ///< for which those that are still absent are waited for
  };

  /// Null if there is no way to share. The files must outlive the result.
  static std::unique_ptr<Exchange> join(std::span<RemoteFile* const> files, Company company);

  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange();

  /// Replaces what this rank still wants.
  void expect(std::span<const FileRange> ranges);

  /// Fills `into` from `offset` on. Gives the number of bytes that came through shared memory.
  std::uint64_t read(std::uint32_t file, std::uint64_t offset, std::span<std::byte> into);

 private:
  class Bell;
  struct SharedSlot;
  struct Board;
  class Turn;

  Exchange(std::span<RemoteFile* const> files, Company company);

  bool take_seat();
  bool read_part(std::uint32_t file, std::uint64_t block, Range part, std::byte* into);
  void fetch(std::uint32_t file, std::uint64_t offset, std::span<std::byte> into);
  void show_life(bool is_progress);

  std::span<RemoteFile* const> files_;
  Company company_;
  std::vector<std::uint64_t> first_blocks_;  ///< by file, in one numbering of all blocks; then their count
  std::vector<std::uint64_t> bytes_wanted_;  ///< by block; guarded by the board's mutex
  std::unique_ptr<Meeting> meeting_;
  Board* board_ = nullptr;
  std::span<std::uint64_t> wanting_seats_;  ///< by block, a bit for each seat; on the board
  std::byte* slot_memory_ = nullptr;
  unsigned seat_ = 0;
  bool is_seated_ = false;
  bool has_arrived_ = false;
};

}  // namespace fst
