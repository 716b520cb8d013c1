#pragma once

#include "backends/backend.hpp"

namespace fst {

/// The CPU's own memory. Its queues do their work at once, on the calling thread.
Backend& host_backend();

/// Fresh zeroed pages, huge ones where the kernel gives them. Throws Error (system).
std::shared_ptr<std::byte> map_host_memory(std::uint64_t bytes);

/// Runs one op on the calling thread.
void run_on_host(const Op& op);

}  // namespace fst
