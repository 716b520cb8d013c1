#include "sys/copy.hpp"

#include <cstdint>
#include <cstring>

#include "sys/numbers.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace fst {
namespace {

constexpr std::size_t line_bytes = 64;

/// Gives `copy_line` the target's whole lines from each of the stretches in turn.
template <std::size_t stretches, class CopyLine>
void copy_in_stretches(std::byte* to, const std::byte* from, std::size_t bytes, const CopyLine& copy_line) {
  constexpr std::size_t page = 4 * KiB;
  if (bytes < 2 * stretches * page) {
    std::memcpy(to, from, bytes);
    return;
  }
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % line_bytes;
  // Stretches at the same place in their pages would look to the CPU as if they overlapped, and wait.
  const std::size_t stride = round_down((bytes - head) / stretches, page) - (page / stretches);

  std::memcpy(to, from, head);
  for (std::size_t along = head; along < head + stride; along += line_bytes) {
    for (std::size_t stretch = 0; stretch < stretches; ++stretch) {
      const std::size_t at = along + (stretch * stride);
      __builtin_prefetch(from + at + (8 * line_bytes));
      copy_line(to + at, from + at);
    }
  }
  std::size_t done = head + (stretches * stride);
  for (; done + line_bytes <= bytes; done += line_bytes) copy_line(to + done, from + done);
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace

void copy_into_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  copy_in_stretches<4>(to, from, bytes, [](std::byte* target, const std::byte* source) {
    __builtin_prefetch(target + (4 * line_bytes), 1);
    std::memcpy(target, source, line_bytes);
  });
}

void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
#ifdef __SSE2__
  copy_in_stretches<8>(to, from, bytes, [](std::byte* target, const std::byte* source) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < line_bytes / sizeof(__m128i); ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(target) + i,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source) + i));
    }
  });
  _mm_sfence();  // such stores are otherwise not ordered before the copy to the device
#else
  copy_into_cache(to, from, bytes);
#endif
}

}  // namespace fst
