// A device under test, buffers on it, and the words in which a check fails.
#pragma once

#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "backends/backend.hpp"
#include "sys/fail.hpp"

namespace fst::selftest {

using Bytes = std::vector<std::byte>;

template <class... Args>
void expect(bool holds, fmt::format_string<Args...> otherwise, Args&&... args) {
  if (!holds) fail(Failure::integrity, otherwise, std::forward<Args>(args)...);
}

inline void expect_equal(const char* what, std::uint64_t got, std::uint64_t wanted) {
  expect(got == wanted, "{} is {}, not {}", what, got, wanted);
}

/// Says how many elements differ, and shows the bits of the first.
inline void expect_same(std::span<const std::byte> got, std::span<const std::byte> wanted, std::size_t size) {
  if (std::memcmp(got.data(), wanted.data(), wanted.size()) == 0) return;
  const auto bits = [size](std::span<const std::byte> bytes, std::size_t index) {
    std::uint64_t code = 0;
    std::memcpy(&code, &bytes[index * size], size);
    return code;
  };
  const std::size_t count = wanted.size() / size;
  std::size_t wrong = 0;
  std::size_t first = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (bits(got, i) != bits(wanted, i) && wrong++ == 0) first = i;
  }
  fail(Failure::integrity, "{0} {1} is {2:#x}, not {3:#x}; {4} of {5} {0}s differ",
       size == 1 ? "byte" : "element", first, bits(got, first), bits(wanted, first), wrong, count);
}

class Rig {
 public:
  Rig(std::shared_ptr<Device> device, unsigned seed)
      : random_(seed), device_(std::move(device)), queue(device_->make_queue()) {}

  std::uint32_t below(std::uint64_t limit) { return static_cast<std::uint32_t>(random_() % limit); }

  Bytes random_bytes(std::size_t count) {
    Bytes bytes(count);
    for (std::size_t at = 0; at < count; at += sizeof(std::uint64_t)) {
      const std::uint64_t word = random_();
      std::memcpy(&bytes[at], &word, std::min(sizeof word, count - at));
    }
    return bytes;
  }

  /// A copy on the device, `misalignment` bytes into an allocation that lives as long as the rig.
  template <class T>
  T* put(const std::vector<T>& items, std::size_t misalignment = 0) {
    const auto bytes = std::as_bytes(std::span(items));
    std::byte* address =
        buffers_.emplace_back(device_->allocate(bytes.size() + misalignment)).get() + misalignment;
    queue->upload(address, bytes.data(), bytes.size());
    queue->finish();
    return reinterpret_cast<T*>(address);
  }

  template <class T>
  std::vector<T> get(const T* address, std::size_t count) {
    std::vector<T> items(count);
    queue->download(reinterpret_cast<std::byte*>(items.data()), reinterpret_cast<const std::byte*>(address),
                    count * sizeof(T));
    queue->finish();
    return items;
  }

  template <class T>
  void expect_at(const T* address, const std::vector<T>& wanted) {
    const std::vector<T> got = get(address, wanted.size());
    expect_same(std::as_bytes(std::span(got)), std::as_bytes(std::span(wanted)), sizeof(T));
  }

  Device& device() { return *device_; }

  std::string context;  ///< the case under way, which a failure's message starts with

 private:
  std::mt19937_64 random_;
  std::shared_ptr<Device> device_;
  std::vector<std::shared_ptr<std::byte>> buffers_;

 public:
  std::unique_ptr<Queue> queue;  // last, so that it drains before the buffers go
};

}  // namespace fst::selftest
