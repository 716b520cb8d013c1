// Where in a whole tensor a rank's saved one came from. docs/saved-ranks.md describes the format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fst {

struct Header;
struct MetadataEntry;

/// Elements that two tensors share. For each r < rows and c < cols, element `from + r * from_pitch + c` of
/// one is element `to + r * to_pitch + c` of the other, in row-major order. It is never empty, and neither
/// pitch is less than `cols`.
struct Patch {
  std::uint64_t rows = 1;
  std::uint64_t cols = 0;
  std::uint64_t from = 0;
  std::uint64_t from_pitch = 0;
  std::uint64_t to = 0;
  std::uint64_t to_pitch = 0;

  static Patch run(std::uint64_t count, std::uint64_t from, std::uint64_t to) {
    return {1, count, from, count, to, count};
  }

  [[nodiscard]] std::uint64_t from_end() const { return from + ((rows - 1) * from_pitch) + cols; }
  [[nodiscard]] Patch reversed() const { return {rows, cols, to, to_pitch, from, from_pitch}; }
  bool operator==(const Patch&) const = default;
};

struct Origin {
  /// Absent if the saved tensor holds nothing of the whole one: it is empty, or all padding.
  std::optional<std::vector<std::uint64_t>> whole_shape;
  std::vector<Patch> patches;  ///< from the whole tensor to the saved one

  bool operator==(const Origin&) const = default;
};

/// What files record of their tensors' origins, from best to worst.
enum class Origins : std::uint8_t { known, unrecorded, damaged };

/// Collects the metadata that records the origins of one file's tensors.
class OriginRecord {
 public:
  /// The entries go to `metadata`, which must outlive this object.
  explicit OriginRecord(std::vector<MetadataEntry>& metadata) : metadata_(metadata) {}

  /// For each tensor, in any order. One that is whole has no origin.
  void add(std::string_view tensor, const std::optional<Origin>& origin);
  void finish();

 private:
  std::vector<MetadataEntry>& metadata_;
  std::uint64_t digest_ = 0;
};

/// At least the bytes that an origin takes in a header, beside its tensor's name.
std::uint64_t header_bytes_of(const Origin& origin);

/// Sets the origins of the header's tensors. Only merging needs them, so a damaged record is no error here.
Origins parse_origins(Header& header);

}  // namespace fst
