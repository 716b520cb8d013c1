// Where a run's outputs go: into arenas of our own, into the caller's memory, or nowhere.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backends/backend.hpp"
#include "fst/copy.hpp"
#include "pipeline/sink.hpp"
#include "plan/layout.hpp"

namespace fst {

using Devices = std::vector<std::shared_ptr<Device>>;

/// Where an output's first byte lies. Its rows follow at Output::row_stride.
struct Placement {
  std::uint32_t buffer = 0;  ///< index in Destination::buffers
  std::uint64_t offset = 0;
};

/// What the pipeline does about the bytes that no rectangle writes: missing elements, which must be zero, and
/// the padding between rows.
enum class Gaps : std::uint8_t {
  are_zero,       ///< nothing
  zero_all,       ///< it zeroes both
  spare_padding,  ///< it zeroes missing elements; the padding is somebody else's
};

struct DestinationTraits {
  bool keeps_outputs =
      true;               ///< otherwise they only pass through the slots' memory, and there are no buffers
  bool has_sink = false;  ///< those that pass through are handed to it
};

class Destination {
 public:
  virtual ~Destination() = default;

  [[nodiscard]] virtual bool keeps_outputs() const { return true; }
  [[nodiscard]] virtual Sink* sink() const { return nullptr; }
  [[nodiscard]] DestinationTraits traits() const { return {keeps_outputs(), sink() != nullptr}; }

  /// What prepare() will allocate on one of the run's devices.
  [[nodiscard]] virtual std::uint64_t bytes_to_allocate(unsigned /*device*/) const { return 0; }

  /// False while the buffers are still in use by their owner.
  [[nodiscard]] virtual bool is_available() { return true; }

  /// Makes the buffers ready to be written.
  virtual Gaps prepare(const Devices& devices) = 0;

  /// One copy to a device never spans two buffers, since they may be separate allocations.
  [[nodiscard]] virtual std::span<const Buffer> buffers() const = 0;
  [[nodiscard]] virtual Placement placement_of(std::uint32_t output) const = 0;

  [[nodiscard]] std::byte* address_of(std::uint32_t output) const {
    const Placement placement = placement_of(output);
    return buffers()[placement.buffer].base + placement.offset;
  }
};

/// With row padding and alignment.
std::uint64_t bytes_in_arena(const Output& output);

/// One allocation for each rank, with the outputs side by side.
std::unique_ptr<Destination> make_arena_destination(const Layout& layout, unsigned device_count);

/// A buffer for each output. Nothing is written until every fence has passed.
std::unique_ptr<Destination> make_caller_destination(std::vector<Buffer> buffers, std::vector<Fence> fences);

/// Keeps nothing. `sink` may be null.
std::unique_ptr<Destination> make_passing_destination(Sink* sink);

}  // namespace fst
