// What stands behind Transfer. The caller's thread checks copies and queues them, and a thread of ours loads
// all that is queued as one batch. Batches therefore grow for as long as the caller is the faster of the two.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "load/claims.hpp"
#include "load/loader.hpp"
#include "plan/views.hpp"
#include "sys/fork.hpp"

namespace fst {

class Copier {
 public:
  /// `seconds_so_far` went on the headers.
  Copier(std::shared_ptr<const Catalog> catalog, const Options& options, double seconds_so_far);

  void add(std::span<const Copy> copies, GpuStream stream);
  void wait(const OnProgress& on_progress);
  Report report();

 private:
  struct Batch {
    std::vector<PlacedRect> rects;
    std::vector<Fence> fences;
    std::uint64_t copies = 0;
  };

  [[nodiscard]] std::uint32_t source_named(std::string_view name) const;
  void load_batches(const std::stop_token& stop);
  void load(Batch batch, const std::stop_token& stop);
  void cancel(std::unique_lock<std::mutex>& lock);

  HomeProcess home_;
  std::shared_ptr<const LoadSetup> setup_;
  unsigned rank_;
  std::unordered_map<std::string_view, std::uint32_t> sources_;
  Loader loader_;
  std::atomic<std::uint64_t> bytes_in_batch_ = 0;  ///< about how much of the running batch is done

  std::mutex mutex_;
  std::condition_variable_any changed_;
  Claims claims_;  ///< since the last wait
  Batch queued_;
  bool running_ = false;
  std::exception_ptr error_;
  Report report_;
  std::uint64_t bytes_added_ = 0;
  std::jthread thread_;  // last, so that it ends first
};

}  // namespace fst
