#pragma once

#include <span>

#include "backends/gpu/vendor.hpp"

namespace fst::gpu {

/// Each launches once for every few dozen items, whatever their sizes, and throws at the first that fails.
void launch_ops(const Kernels& kernels, std::span<const Op> ops, GPU(Stream_t) stream);
void launch_checksums(const Kernels& kernels, std::span<const Region> regions, const CrcPowers* powers,
                      GPU(Stream_t) stream);
void launch_unpacking(const Kernels& kernels, const Unpacking& unpacking, std::span<const Frame> frames,
                      const CrcPowers* powers, GPU(Stream_t) stream);

}  // namespace fst::gpu
