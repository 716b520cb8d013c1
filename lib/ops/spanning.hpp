#pragma once

#include <cstdint>
#include <vector>

#include "ops/op.hpp"

namespace fst {

/// Appends ops like `op` over rows that may have more elements than one op can. `op.src` or `op.dst` is the
/// start.
void append_spanning(std::vector<Op>& ops, Op op, std::uint64_t rows, std::uint64_t cols,
                     std::uint64_t pitch);

}  // namespace fst
