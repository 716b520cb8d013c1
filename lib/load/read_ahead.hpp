// What stands behind TensorStream: a plan cut into batches, each loaded into memory of its own by a thread
// that keeps ahead of the caller.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>

#include "load/loader.hpp"
#include "load/planning.hpp"
#include "sys/fork.hpp"

namespace fst {

class ReadAhead {
 public:
  ReadAhead(std::shared_ptr<const LoadPlan> plan, std::uint64_t budget_bytes);

  std::optional<Tensor> next(const OnProgress& on_progress);
  Report report();

 private:
  struct Ready {
    Tensor tensor;
    std::optional<std::uint64_t> batch_bytes;  ///< on the first tensor of a batch
  };

  void load_batches(Loader& loader, const std::stop_token& stop);

  HomeProcess home_;
  std::shared_ptr<const LoadPlan> plan_;
  std::uint64_t budget_bytes_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  Report report_;
  std::deque<Ready> ready_;
  std::uint64_t held_bytes_ = 0;     ///< of batches being loaded, waiting, or with the caller
  std::uint64_t current_bytes_ = 0;  ///< of the batch that the last tensor came from
  std::uint64_t passed_bytes_ = 0;   ///< of the batch before it, until the next call
  bool starved_ = false;             ///< the caller is waiting, so even a batch over the budget must come
  bool finished_ = false;
  std::exception_ptr error_;
  std::jthread thread_;  // last, so that it ends first
};

}  // namespace fst
