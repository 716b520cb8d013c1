// What the stand-ins for cuFile and hipFile share.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "simulation/device_address.hpp"

namespace fst::test {

inline long simulated_number(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::strtol(text, nullptr, 10) : 0;
}

template <class Status>
Status status_with(long code) {
  Status status{};
  status.err = static_cast<decltype(status.err)>(code);
  return status;
}

/// As pread, to a simulated GPU, from a descriptor that may be a direct one.
inline ssize_t read_to_device(int descriptor, void* buffer, std::size_t bytes, off_t offset,
                              off_t buffer_offset) {
  const std::size_t rounded = (bytes + 4095) / 4096 * 4096;
  const std::unique_ptr<void, void (*)(void*)> bounce(std::aligned_alloc(4096, rounded), std::free);
  const ssize_t got = std::min(pread(descriptor, bounce.get(), rounded, offset), static_cast<ssize_t>(bytes));
  if (got > 0) std::memcpy(static_cast<char*>(memory_behind(buffer)) + buffer_offset, bounce.get(), got);
  return got;
}

}  // namespace fst::test
