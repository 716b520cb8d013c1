// How a tensor of scales covers its weight, judged from the two shapes and the config's block size.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "ops/op.hpp"
#include "plan/layers.hpp"

namespace fst::plan {

using BlockSize = std::array<std::uint64_t, 2>;

bool is_scale_type(DType type);

/// Whether the weight is plain FP8 or INT8, and has a scale.
bool is_scaled(const Layer& layer);

/// Whether the weight is quantised in any other way, such as GPTQ's.
bool is_packed(const Layer& layer);

/// The block, in the order of the weight's last two dimensions, if the layer is in a block format: one whose
/// kernels need whole blocks. `configured` is ModelConfig::block().
std::optional<BlockSize> format_block(const Layer& layer, const std::optional<BlockSize>& configured);

/// The block of any scales that have as many dimensions as their weight. Throws Error (usage) if in doubt.
BlockSize block_of(const Layer& layer, const std::optional<BlockSize>& configured);

/// The grid of a layer's stored scales. Throws Error (usage) if they fit the weight in no known way.
ScaleGrid stored_grid(const Layer& layer, const std::optional<BlockSize>& configured);

/// The grid of the scales that --quantize makes for a matrix or a stack of them.
ScaleGrid new_grid(const Layer& layer, Scale scale);

}  // namespace fst::plan
