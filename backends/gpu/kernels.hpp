#pragma once

#include <span>

#include "backends/gpu/vendor.hpp"
#include "ops/crc_math.hpp"
#include "ops/op.hpp"

namespace fst::gpu {

/// Each launches once for every few dozen items, whatever their sizes.
GPU(Error_t) launch_ops(std::span<const Op> ops, GPU(Stream_t) stream);
GPU(Error_t) launch_checksums(std::span<const Region> regions, const CrcPowers* powers, GPU(Stream_t) stream);

}  // namespace fst::gpu
