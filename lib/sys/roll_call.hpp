// Lets the processes of one user on one machine find out how many of them do the same thing.
//
// Each takes a numbered seat, which is a socket's name in Linux's abstract namespace. The kernel frees it
// however the process ends, so nothing is left behind. No data passes, and nobody ever waits for another.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "sys/file.hpp"

namespace fst {

class RollCall {
 public:
  /// The process is present for as long as it holds a result, and counts once however many it holds.
  static std::shared_ptr<RollCall> join(std::string_view topic);

  /// Use join.
  explicit RollCall(std::string name);

  /// The processes that are present, this one included. The answer may be a few milliseconds old. It is 1
  /// where a sandbox allows no sockets.
  unsigned count();

 private:
  std::string name_;
  File seat_;
  unsigned seat_number_ = 0;

  std::mutex mutex_;
  std::chrono::steady_clock::time_point counted_at_;
  unsigned count_ = 1;
};

/// For what only one process should do at a time: the seat is taken while the result lives. Nothing if
/// another has it. Where a sandbox allows no sockets, everyone gets it.
std::optional<File> take_only_seat(std::string_view topic);

}  // namespace fst
