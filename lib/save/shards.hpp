// Which file each saved tensor goes to, and the headers of those files.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "fst/options.hpp"
#include "plan/layout.hpp"

namespace fst {

struct Shard {
  unsigned rank = 0;
  unsigned part = 0;
  std::vector<std::uint32_t> outputs;  ///< in the order of their data
  std::uint64_t data_offset = 0;
  std::uint64_t data_bytes = 0;

  [[nodiscard]] std::string file_name() const { return file_name_of(RankPart{rank, part}); }
};

/// Where an output's first byte goes.
struct ShardPlace {
  std::uint32_t shard = 0;
  std::uint64_t offset = 0;  ///< from the start of the shard's data
};

class ShardSet {
 public:
  /// A shard holds at most `part_bytes` of data, or one larger tensor. The layout must outlive the set.
  ShardSet(const Catalog& catalog, const Layout& layout, const Options& options, std::uint64_t part_bytes);

  /// Equal in all processes that save ranks of the same source with the same settings.
  [[nodiscard]] const std::string& id() const { return stamp_.set; }
  [[nodiscard]] const std::vector<Shard>& shards() const { return shards_; }  ///< by rank, then part
  [[nodiscard]] ShardPlace place_of(std::uint32_t output) const { return places_[output]; }
  [[nodiscard]] std::uint64_t total_bytes() const;

  /// All that precedes the shard's data. Its length doesn't depend on the outputs' checksums, `crcs`.
  [[nodiscard]] std::string header(const Shard& shard, std::span<const std::uint32_t> crcs) const;

 private:
  const Layout& layout_;
  Stamp stamp_;  ///< without what differs from shard to shard
  std::vector<Shard> shards_;
  std::vector<ShardPlace> places_;
};

}  // namespace fst
