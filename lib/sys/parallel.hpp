#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <stop_token>

namespace fst {

constexpr std::chrono::milliseconds poll_interval{4};

/// Runs task(0) to task(count - 1) on up to `threads` threads, while the calling thread calls `poll`, or
/// else check_cancelled, every poll_interval. The first exception from either requests a stop, and is
/// rethrown once every thread has ended. Long tasks watch the token, or call check_cancelled.
void parallel_for(std::size_t count, unsigned threads,
                  const std::function<void(std::size_t, const std::stop_token&)>& task,
                  const std::function<void()>& poll = {});

}  // namespace fst
