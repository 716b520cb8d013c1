#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <vector>

#include "sys/numbers.hpp"

namespace fst {

/// vector::reserve, asking for huge pages: filling a large vector otherwise goes mostly on page faults.
template <class T>
void reserve_large(std::vector<T>& vector, std::size_t count) {
  vector.reserve(count);
  auto* start = reinterpret_cast<std::byte*>(vector.data());
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  const std::uint64_t begin = round_up(address, huge_page_bytes);
  const std::uint64_t end = round_down(address + count * sizeof(T), huge_page_bytes);
  // Fewer, larger faults. Only speed depends on these calls.
  if (begin < end) madvise(start + (begin - address), end - begin, MADV_HUGEPAGE);
  const std::uint64_t first_page = round_down(address, 4 * KiB);
  if (count > 0)
    madvise(start - (address - first_page), address - first_page + (count * sizeof(T)), MADV_POPULATE_WRITE);
}

}  // namespace fst
