#include "backends/host/host_backend.hpp"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>

#include "ops/crc.hpp"
#include "ops/packing.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

class HostQueue final : public Queue {
 public:
  void upload(std::byte* device, const std::byte* host, std::size_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  void download(std::byte* host, const std::byte* device, std::size_t bytes) override {
    std::memcpy(host, device, bytes);
  }
  void run(std::span<const Op> ops) override {
    for (const Op& op : ops) run_on_host(op);
  }
  void checksum(std::span<const Region> regions) override {
    for (const Region& region : regions) std::atomic_ref(*region.sum) ^= crc_term(region);
  }
  void unpack(const Unpacking& unpacking, std::span<const Frame> frames) override {
    for (const Frame& frame : frames) {
      const std::span into(unpacking.unpacked + frame.to, frame.bytes);
      const bool is_sound =
          unpack_frame(frame.packing, {unpacking.packed + frame.from, frame.packed_bytes}, into) &&
          crc_extend(0, into) == frame.crc;
      if (!is_sound) *unpacking.fault = std::max(*unpacking.fault, frame.to + 1);
    }
  }
  void finish() override {}
};

/// Has the kernel add zero to the word, atomically. That changes nothing, even beside a thread that writes,
/// and where the word can't be written it gives an error and not a signal.
bool is_writable(const std::byte* address) {
  std::uint32_t nobody_waits = 0;
  const std::uint64_t word = round_down(reinterpret_cast<std::uintptr_t>(address), sizeof nobody_waits);
  return syscall(SYS_futex, &nobody_waits, FUTEX_WAKE_OP_PRIVATE, 0, nullptr, word,
                 FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0)) >= 0 ||
         errno != EFAULT;
}

class HostDevice final : public Device {
 public:
  explicit HostDevice(DeviceInfo info) : info_(std::move(info)) {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] std::uint64_t free_bytes() const override { return available_memory(); }
  std::shared_ptr<std::byte> allocate(std::uint64_t bytes) override { return map_host_memory(bytes); }
  [[nodiscard]] bool allocates_zeros() const override { return true; }
  [[nodiscard]] std::optional<std::size_t> find_foreign(
      std::span<std::byte* const> addresses) const override {
    const auto foreign = std::ranges::find_if_not(addresses, is_writable);
    return foreign == addresses.end() ? std::nullopt : std::optional(foreign - addresses.begin());
  }
  std::shared_ptr<void> pin(std::span<std::byte> /*host*/) override { return nullptr; }
  std::unique_ptr<Queue> make_queue() override { return std::make_unique<HostQueue>(); }

 private:
  DeviceInfo info_;
};

class HostBackend final : public Backend {
 public:
  int device_count() override { return 1; }
  DeviceInfo describe(int /*index*/) override {
    return {.name = "host memory",
            .total_bytes = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE))};
  }
  std::shared_ptr<Device> open(int index) override { return std::make_shared<HostDevice>(describe(index)); }
};

}  // namespace

Backend& host_backend() {
  static HostBackend backend;
  return backend;
}

std::shared_ptr<std::byte> map_host_memory(std::uint64_t bytes) {
  const std::uint64_t mapped = bytes + huge_page_bytes;
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) {
    fail(Failure::system, "cannot allocate {} of host memory: {}. Raise the memory limit, or use --stream.",
         format_bytes(bytes), errno_text(errno));
  }
  const auto address = reinterpret_cast<std::uintptr_t>(base);
  std::byte* aligned = static_cast<std::byte*>(base) + (round_up(address, huge_page_bytes) - address);
  madvise(aligned, bytes, MADV_HUGEPAGE);  // only speed depends on it
  return {aligned, [base, mapped](std::byte*) { munmap(base, mapped); }};
}

}  // namespace fst
