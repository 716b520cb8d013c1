#pragma once

#include <memory>
#include <stop_token>
#include <vector>

#include "pipeline/job.hpp"

namespace fst {

/// What a worker is slow to make, kept between runs. Members go in reverse order: queues drain first.
struct WorkerKit {
  std::shared_ptr<std::byte> memory;
  std::uint64_t memory_bytes = 0;
  std::shared_ptr<void> pinned;
  std::vector<std::unique_ptr<Queue>> queues;  ///< by device
};

/// Takes steps from the job until none is left. However it ends, none of its reads or copies is in flight.
void run_worker(Job& job, unsigned index, WorkerKit& kit, const std::stop_token& stop);

}  // namespace fst
