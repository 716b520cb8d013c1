// The addresses of the simulated GPUs. Each is a heap address with one high bit set, which no mapping has.
// The host therefore faults if it touches device memory, as it would with a real GPU, while AddressSanitizer
// still watches the ends of each allocation when the simulation itself reads or writes there.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace fst::test {

/// Above the addresses that Linux gives a process, and below the top byte, which ARM ignores.
constexpr std::uintptr_t device_address_bit = std::uintptr_t{1} << 54;

inline bool is_device_address(const void* address) {
  return (reinterpret_cast<std::uintptr_t>(address) & device_address_bit) != 0;
}

// NOLINTBEGIN(performance-no-int-to-ptr)
template <class T>
T* device_address_of(T* memory) {
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(memory) | device_address_bit);
}

/// The heap memory behind a device address. Null stays null, and a host address ends the process.
template <class T>
T* memory_behind(T* address) {
  if (address != nullptr && !is_device_address(address)) {
    std::fputs("the simulated GPU was given a host address in place of one of its own\n", stderr);
    std::abort();
  }
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(address) & ~device_address_bit);
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace fst::test
