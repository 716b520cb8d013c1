#include "ops/packing.hpp"

#include <algorithm>

namespace fst {

PackedFrame pack_frame(std::span<const std::byte> data, std::span<std::byte> into) {
  std::ranges::copy(data, into.begin());
  return {Packing::plain, static_cast<std::uint32_t>(data.size())};
}

bool unpack_frame(Packing packing, std::span<const std::byte> packed, std::span<std::byte> into) {
  if (packing != Packing::plain) return false;
  std::ranges::copy(packed, into.begin());
  return true;
}

}  // namespace fst
