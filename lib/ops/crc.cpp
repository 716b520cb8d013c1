#include "ops/crc.hpp"

#include <isa-l/crc.h>

#include <array>
#include <cstring>

namespace fst {

const CrcPowers& crc_powers() {
  static const CrcPowers powers = make_crc_powers();
  return powers;
}

std::uint32_t crc_extend(std::uint32_t linear, std::span<const std::byte> bytes) {
  return ~crc32_gzip_refl(~linear, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

std::uint32_t crc_term(const Region& region) {
  const std::size_t width = region.row_bytes;
  const bool adjacent = region.rows == 1 || region.message_pitch == width;
  constexpr std::size_t narrow = 1024;
  std::uint32_t linear = 0;
  if (width == 0) return 0;
  if (adjacent && (region.rows == 1 || region.pitch == width)) {
    linear = crc_extend(0, {region.data, region.rows * width});
  } else if (adjacent && width <= narrow) {
    // A call's fixed cost outweighs a narrow row, so rows are gathered in the L1 cache first.
    alignas(64) std::array<std::byte, 16 * narrow> gathered;  // NOLINT(*-member-init)
    for (std::uint64_t row = 0; row < region.rows;) {
      std::size_t used = 0;
      for (; row < region.rows && used + width <= gathered.size(); ++row, used += width) {
        std::memcpy(gathered.data() + used, region.data + (row * region.pitch), width);
      }
      linear = crc_extend(linear, {gathered.data(), used});
    }
  } else {
    const std::uint32_t gap = crc_shift(crc_powers(), crc_one, region.message_pitch - width);
    for (std::uint64_t row = 0; row < region.rows; ++row) {
      if (!adjacent) linear = crc_multiply(linear, gap);
      linear = crc_extend(linear, {region.data + (row * region.pitch), width});
    }
  }
  return crc_shift(crc_powers(), linear, region.bytes_after);
}

std::uint32_t crc_finish(std::uint32_t linear, std::uint64_t message_bytes) {
  return ~(linear ^ crc_shift(crc_powers(), ~0U, message_bytes));
}

}  // namespace fst
