// A bus for each simulated GPU, which takes time over its uploads, one after another.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "sys/stopwatch.hpp"

namespace fst::test {

class SimulatedBuses {
 public:
  /// In imagined time the host's work takes none, and the clock moves only when the host waits for a bus. It
  /// shows what the order of a load's uploads and waits allows, however busy the machine is.
  enum class Time : std::uint8_t { real, imagined };
  using Observer = std::function<void(int device, double begin, double end)>;

  SimulatedBuses(double bytes_per_second, Time time, Observer observer)
      : bytes_per_second_(bytes_per_second), time_(time), observer_(std::move(observer)) {}

  /// Gives the moment at which the upload ends.
  double upload(int device, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    double& free_at = free_at_[device];
    const double begin = std::max(free_at, time_ == Time::real ? clock_.seconds() : waited_until_);
    free_at = begin + (static_cast<double>(bytes) / bytes_per_second_);
    observer_(device, begin, free_at);
    return free_at;
  }

  void wait_until(double moment) {
    if (time_ == Time::real)
      std::this_thread::sleep_for(std::chrono::duration<double>(moment - clock_.seconds()));
    const std::lock_guard lock(mutex_);
    waited_until_ = std::max(waited_until_, moment);
  }

 private:
  double bytes_per_second_;
  Time time_;
  Observer observer_;
  Stopwatch clock_;
  std::mutex mutex_;
  std::map<int, double> free_at_;
  double waited_until_ = 0;
};

}  // namespace fst::test
