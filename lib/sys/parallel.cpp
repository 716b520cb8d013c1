#include "sys/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "sys/cancel.hpp"
#include "sys/fail.hpp"

namespace fst {

void parallel_for(std::size_t count, unsigned threads,
                  const std::function<void(std::size_t, const std::stop_token&)>& task,
                  const std::function<void()>& poll) {
  std::stop_source stop;
  std::exception_ptr first_error;
  const auto guarded = [&](const auto& work) {
    try {
      work();
    } catch (...) {
      if (stop.request_stop()) first_error = std::current_exception();
    }
  };

  std::atomic<std::size_t> next = 0;
  const auto take_tasks = [&] {
    for (std::size_t i = 0; !stop.stop_requested() && (i = next++) < count;) task(i, stop.get_token());
  };
  const std::size_t wanted = std::min<std::size_t>(count, std::max(threads, 1U));
  if (wanted == 1 && !poll) return take_tasks();

  std::mutex mutex;
  std::condition_variable all_ended;
  std::size_t ended = 0;
  std::vector<std::jthread> pool;
  guarded([&] {
    try {
      while (pool.size() < wanted) {
        pool.emplace_back([&] {
          const CancelScope scope(stop.get_token());
          guarded(take_tasks);
          const std::lock_guard lock(mutex);
          if (++ended == wanted) all_ended.notify_one();
        });
      }
    } catch (const std::system_error& error) {
      fail(Failure::system,
           "cannot start a thread: {}. Raise the memory or process limit, or lower --threads.", error.what());
    }
    while (true) {
      poll ? poll() : check_cancelled();
      std::unique_lock lock(mutex);
      if (all_ended.wait_for(lock, poll_interval, [&] { return ended == wanted; })) break;
    }
  });
  pool.clear();
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace fst
