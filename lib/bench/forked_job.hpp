// A job of processes on this machine that needs neither a launcher nor MPI.
#pragma once

#include "bench/transport.hpp"

namespace fst::bench {

/// Makes this process the first of `size`, and returns in each of them. Call it once, before any thread or
/// GPU runtime has started. The others print nothing on stdout, and die with the first.
Transport* fork_job(unsigned size);

}  // namespace fst::bench
