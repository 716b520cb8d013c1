// A GPU made of host memory, whose queues put work off for as long as the interface allows. A slot that is
// reused early, or a result that is read early, then gives wrong bytes every time rather than once in a
// while. The host can't touch its memory: see device_address.hpp.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>

#include "backends/host/host_backend.hpp"
#include "fst/error.hpp"
#include "simulation/device_address.hpp"
#include "simulation/simulated_buses.hpp"

namespace fst::test {

/// Counts start at 1; 0 is never.
struct DeviceFaults {
  unsigned seed = 0;
  long flipped_upload = 0;
  long flipped_kernel = 0;
  long failed_upload = 0;
  long failed_allocation = 0;
  long refused_file_pin = 0;
  std::uint64_t free_bytes = std::uint64_t{16} << 30;

  /// What becomes of every op of one kind.
  std::optional<Conversion> wrong_op;
  std::optional<Conversion> crashing_op;
  std::optional<Conversion> hanging_op;
};

/// Is told of every byte that is taken or, as a negative count, given back. The kind is "device" or "pinned".
using MemoryMeter = std::function<void(const char* kind, std::int64_t bytes)>;

class SimulatedGpu final : public Device {
 public:
  SimulatedGpu(
      DeviceInfo info, const DeviceFaults& faults, MemoryMeter meter = [](const char*, std::int64_t) {},
      SimulatedBuses* buses = nullptr)
      : info_(std::move(info)), faults_(faults), meter_(std::move(meter)), buses_(buses) {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] std::uint64_t free_bytes() const override { return faults_.free_bytes; }

  std::shared_ptr<std::byte> allocate(std::uint64_t bytes) override {
    if (++allocations_ == faults_.failed_allocation) throw Error(Failure::system, "simulated: out of memory");
    if (bytes >= std::uint64_t{1} << 40) throw Error(Failure::system, "simulated: cannot allocate so much");
    // From the heap, so that AddressSanitizer watches its ends, and dirty, as real device memory is.
    constexpr std::align_val_t alignment{256};
    auto* memory = static_cast<std::byte*>(operator new(bytes, alignment));
    std::memset(memory, 0xa5, bytes);
    std::byte* start = device_address_of(memory);
    const std::lock_guard lock(allocated_->mutex);
    allocated_->ends[start] = start + bytes;
    return {start, [memory, allocated = allocated_, metered = meter("device", bytes)](std::byte* address) {
              const std::lock_guard freeing(allocated->mutex);
              allocated->ends.erase(address);
              operator delete(memory, alignment);
            }};
  }

  [[nodiscard]] std::optional<std::size_t> find_foreign(
      std::span<std::byte* const> addresses) const override {
    const std::lock_guard lock(allocated_->mutex);
    for (std::size_t i = 0; i < addresses.size(); ++i) {
      const auto next = allocated_->ends.upper_bound(addresses[i]);
      if (next == allocated_->ends.begin() || std::prev(next)->second <= addresses[i]) return i;
    }
    return std::nullopt;
  }

  /// A simulated stream is a Queue of this device, whose work is put off like any other's.
  Fence mark(GpuStream stream) override {
    return [stream] {
      if (stream != nullptr) static_cast<Queue*>(stream)->finish();
      return true;
    };
  }

  std::shared_ptr<void> pin(std::span<std::byte> host) override { return meter("pinned", host.size()); }
  std::shared_ptr<void> pin_file(std::span<const std::byte> pages) override {
    return ++file_pins_ == faults_.refused_file_pin ? nullptr : meter("pinned", pages.size());
  }
  std::unique_ptr<Queue> make_queue() override { return std::make_unique<LateQueue>(*this); }

 private:
  class LateQueue final : public Queue {
   public:
    explicit LateQueue(SimulatedGpu& gpu) : gpu_(gpu), random_(gpu.faults_.seed + ++gpu.queues_) {}
    LateQueue(const LateQueue&) = delete;
    ~LateQueue() override { run_until(queued_); }

    void upload(std::byte* device, const std::byte* host, std::size_t bytes) override {
      std::byte* memory = memory_behind(device);
      const long number = ++gpu_.uploads_;
      if (number == gpu_.faults_.failed_upload) throw Error(Failure::system, "simulated: the copy failed");
      if (gpu_.buses_ != nullptr) uploaded_at_ = gpu_.buses_->upload(gpu_.info_.id.index, bytes);
      enqueue([=, this] {
        std::memcpy(memory, host, bytes);
        if (number == gpu_.faults_.flipped_upload) memory[bytes / 2] ^= std::byte{4};
      });
    }

    void download(std::byte* host, const std::byte* device, std::size_t bytes) override {
      enqueue([=] { std::memcpy(host, memory_behind(device), bytes); });
    }

    void run(std::span<const Op> ops) override {
      const bool writes = !ops.empty() && ops[0].dst != nullptr && ops[0].conversion != Conversion::zero;
      const bool flips = writes && ++gpu_.kernels_ == gpu_.faults_.flipped_kernel;
      const auto holds = [&](std::optional<Conversion> kind) {
        return kind && std::ranges::count(ops, *kind, &Op::conversion) > 0;
      };
      if (holds(gpu_.faults_.crashing_op)) {
        std::fputs("simulated: memory access fault\n", stderr);
        std::abort();
      }
      while (holds(gpu_.faults_.hanging_op)) pause();
      std::vector backwards(ops.rbegin(), ops.rend());
      for (Op& op : backwards) {
        op.src = memory_behind(op.src);
        op.dst = memory_behind(op.dst);
        op.scales = memory_behind(op.scales);
        op.tally = memory_behind(op.tally);
      }
      enqueue([this, flips, backwards] {
        host_->run(backwards);
        if (flips) backwards.back().dst[0] ^= std::byte{1};
        for (const Op& op : backwards) {
          if (op.conversion == gpu_.faults_.wrong_op) op.dst[0] ^= std::byte{1};
        }
      });
    }

    void checksum(std::span<const Region> regions) override {
      std::vector copy(regions.begin(), regions.end());
      for (Region& region : copy) {
        region.data = memory_behind(region.data);
        region.sum = memory_behind(region.sum);
      }
      enqueue([this, copy] { host_->checksum(copy); });
    }

    void unpack(const Unpacking& unpacking, std::span<const Frame> frames) override {
      const Unpacking behind{memory_behind(unpacking.packed), memory_behind(unpacking.unpacked),
                             memory_behind(unpacking.fault)};
      enqueue(
          [this, behind, copy = std::vector(frames.begin(), frames.end())] { host_->unpack(behind, copy); });
    }

    void finish() override {
      run_until(queued_);
      if (gpu_.buses_ != nullptr) gpu_.buses_->wait_until(uploaded_at_);
    }

   private:
    void enqueue(std::function<void()> work) {
      waiting_.push_back(std::move(work));
      ++queued_;
      if (random_() % 8 == 0) run_until(queued_ - (random_() % waiting_.size()));  // and sometimes early
    }

    void run_until(std::size_t count) {
      for (; queued_ - waiting_.size() < count; waiting_.pop_front()) waiting_.front()();
    }

    SimulatedGpu& gpu_;
    std::minstd_rand random_;
    std::unique_ptr<Queue> host_ = host_backend().open(0)->make_queue();
    std::deque<std::function<void()>> waiting_;
    std::size_t queued_ = 0;
    double uploaded_at_ = 0;
  };

  /// Counts the bytes as taken for as long as the result lives.
  std::shared_ptr<void> meter(const char* kind, std::uint64_t bytes) {
    const auto count = static_cast<std::int64_t>(bytes);
    meter_(kind, count);
    return {this, [meter = meter_, kind, count](void*) { meter(kind, -count); }};
  }

  /// The memory may outlive the device.
  struct Allocated {
    std::mutex mutex;
    std::map<const std::byte*, const std::byte*> ends;
  };

  std::shared_ptr<Allocated> allocated_ = std::make_shared<Allocated>();
  DeviceInfo info_;
  DeviceFaults faults_;
  MemoryMeter meter_;
  SimulatedBuses* buses_;  ///< null if uploads take no time
  std::atomic<unsigned> queues_ = 0;
  std::atomic<long> allocations_ = 0;
  std::atomic<long> file_pins_ = 0;
  std::atomic<long> uploads_ = 0;
  std::atomic<long> kernels_ = 0;
};

}  // namespace fst::test
