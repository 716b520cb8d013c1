#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace fst {

struct Progress {
  std::string_view stage;  ///< "opening", "loading", "recomputing", "hashing", "downloading" or "saving"
  std::uint64_t done_bytes = 0;
  std::uint64_t total_bytes = 0;
};

/// Called every few milliseconds, on the thread that asked for the work. To cancel, throw: the work stops,
/// frees what it holds, and the exception comes out of the call.
using OnProgress = std::function<void(const Progress&)>;

}  // namespace fst
