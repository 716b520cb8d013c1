#include "pipeline/destination.hpp"

#include "schedule/geometry.hpp"
#include "schedule/schedule.hpp"
#include "sys/assert.hpp"
#include "sys/reserve.hpp"

namespace fst {
namespace {

class ArenaDestination final : public Destination {
 public:
  ArenaDestination(const Layout& layout, unsigned device_count)
      : device_count_(device_count), arenas_(layout.ranks.size()) {
    reserve_large(placements_, layout.outputs.size());
    std::uint32_t arena = 0;
    for (const Output& output : layout.outputs) {
      while (layout.ranks[arena] != output.rank) ++arena;
      placements_.push_back({arena, arenas_[arena].bytes});
      arenas_[arena].bytes += bytes_in_arena(output);
    }
  }

  [[nodiscard]] std::uint64_t bytes_to_allocate(unsigned device) const override {
    std::uint64_t bytes = 0;
    for (std::size_t i = 0; i < arenas_.size(); ++i)
      bytes += device_of_rank(i, device_count_) == device ? arenas_[i].bytes : 0;
    return bytes;
  }

  Gaps prepare(const Devices& devices) override {
    for (std::size_t i = 0; i < arenas_.size(); ++i) {
      const auto memory = devices[device_of_rank(i, device_count_)]->allocate(arenas_[i].bytes);
      arenas_[i].base = memory.get();
      arenas_[i].owner = memory;
    }
    return devices.front()->allocates_zeros() ? Gaps::are_zero : Gaps::zero_all;
  }

  [[nodiscard]] std::span<const Buffer> buffers() const override { return arenas_; }
  [[nodiscard]] Placement placement_of(std::uint32_t output) const override { return placements_[output]; }

 private:
  unsigned device_count_;
  std::vector<Buffer> arenas_;
  std::vector<Placement> placements_;
};

class CallerDestination final : public Destination {
 public:
  CallerDestination(std::vector<Buffer> buffers, std::vector<Fence> fences)
      : buffers_(std::move(buffers)), fences_(std::move(fences)) {}

  bool is_available() override {
    while (!fences_.empty() && fences_.back()()) fences_.pop_back();
    return fences_.empty();
  }

  Gaps prepare(const Devices& /*devices*/) override { return Gaps::spare_padding; }

  [[nodiscard]] std::span<const Buffer> buffers() const override { return buffers_; }
  [[nodiscard]] Placement placement_of(std::uint32_t output) const override { return {output, 0}; }

 private:
  std::vector<Buffer> buffers_;
  std::vector<Fence> fences_;
};

class PassingDestination final : public Destination {
 public:
  explicit PassingDestination(Sink* sink) : sink_(sink) {}

  [[nodiscard]] bool keeps_outputs() const override { return false; }
  [[nodiscard]] Sink* sink() const override { return sink_; }

  /// Zeros add nothing to a CRC, and a sink takes what it isn't given for zeros.
  Gaps prepare(const Devices& /*devices*/) override { return Gaps::are_zero; }

  [[nodiscard]] std::span<const Buffer> buffers() const override { return {}; }
  [[nodiscard]] Placement placement_of(std::uint32_t /*output*/) const override {
    fail_assertion("an output that is not kept has no place", __FILE_NAME__, __LINE__);
  }

 private:
  Sink* sink_;
};

}  // namespace

std::uint64_t bytes_in_arena(const Output& output) {
  return round_up(memory_bytes(output), tensor_alignment);
}

std::unique_ptr<Destination> make_arena_destination(const Layout& layout, unsigned device_count) {
  return std::make_unique<ArenaDestination>(layout, device_count);
}

std::unique_ptr<Destination> make_caller_destination(std::vector<Buffer> buffers, std::vector<Fence> fences) {
  return std::make_unique<CallerDestination>(std::move(buffers), std::move(fences));
}

std::unique_ptr<Destination> make_passing_destination(Sink* sink) {
  return std::make_unique<PassingDestination>(sink);
}

}  // namespace fst
