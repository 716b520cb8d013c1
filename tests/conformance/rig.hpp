// The device named by FST_TEST_DEVICE, and buffers on it.
#pragma once

#include <random>
#include <vector>

#include "devices/devices.hpp"
#include "support/catch.hpp"
#include "sys/text.hpp"

namespace fst::test {

using Bytes = std::vector<std::byte>;

class Rig {
 public:
  explicit Rig(unsigned seed) : random_(seed) {
    try {
      device_ =
          open_devices(choose_devices(environment("FST_TEST_DEVICE").value_or("cpu"), false).devices).front();
    } catch (const Error& error) {
      skip_all(error.what());
    }
    queue = device_->make_queue();
  }

  std::uint32_t below(std::uint64_t limit) { return static_cast<std::uint32_t>(random_() % limit); }

  Bytes random_bytes(std::size_t count) {
    Bytes bytes(count);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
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

  Device& device() { return *device_; }

 private:
  std::mt19937_64 random_;
  std::shared_ptr<Device> device_;
  std::vector<std::shared_ptr<std::byte>> buffers_;

 public:
  std::unique_ptr<Queue> queue;  // last, so that it drains before the buffers go
};

}  // namespace fst::test
