#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/crc_math.hpp"
#include "ops/op.hpp"

namespace fst {

const CrcPowers& crc_powers();

/// Continues the linear part of a CRC (see crc_math.hpp), which starts at 0, over more bytes.
std::uint32_t crc_extend(std::uint32_t linear, std::span<const std::byte> bytes);

/// A region's term of its message's linear part. Region::sum is not used.
std::uint32_t crc_term(const Region& region);

/// What zlib gives for a message of this length and linear part.
std::uint32_t crc_finish(std::uint32_t linear, std::uint64_t message_bytes);

}  // namespace fst
