#include "sys/copy.hpp"

#include <cstdint>
#include <cstring>

#include "sys/numbers.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace fst {

#ifdef __SSE2__

// The C library has such a copy too, but keeps it for sizes of many megabytes.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t line = 64;
  constexpr std::size_t page = 4 * KiB;
  constexpr std::size_t streams = 8;  // the prefetcher runs ahead in each, so more lines are under way
  constexpr std::size_t ahead = 8 * line;
  if (bytes < 2 * streams * page) {
    std::memcpy(to, from, bytes);
    return;
  }
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % line;
  // Streams at the same place in their pages would look to the CPU as if they overlapped, and wait.
  const std::size_t stride = round_down((bytes - head) / streams, page) - (page / streams);
  const auto stream_line = [&](std::size_t at) {
    for (std::size_t i = 0; i < line / sizeof(__m128i); ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at) + i,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at) + i));
    }
  };

  std::memcpy(to, from, head);
  for (std::size_t at = head; at < head + stride; at += line) {
    for (std::size_t stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(from + at + (stream * stride) + ahead);
      stream_line(at + (stream * stride));
    }
  }
  std::size_t done = head + (streams * stride);
  for (; done + line <= bytes; done += line) stream_line(done);
  std::memcpy(to + done, from + done, bytes - done);
  _mm_sfence();  // such stores are otherwise not ordered before the copy to the device
}

#else

void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
}

#endif

}  // namespace fst
