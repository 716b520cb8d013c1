// Numbers at any address.
#pragma once

#include <bit>
#include <cstring>

#include "ops/portable.hpp"

namespace fst {

static_assert(std::endian::native == std::endian::little);

template <class T>
FST_PORTABLE T load_unaligned(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
FST_PORTABLE void store_unaligned(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

}  // namespace fst
