#pragma once

#include <stop_token>

#include "pipeline/job.hpp"

namespace fst {

/// Takes tasks from the job's pool until none is left. However it ends, none of its reads is in flight.
void run_worker(Job& job, const std::stop_token& stop);

}  // namespace fst
