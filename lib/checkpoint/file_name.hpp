// What the name of a file in a model's folder says about it.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace fst {

/// Copies of a model that are alternatives, like precisions, and so are chosen with --variant.
constexpr std::string_view default_variant = "default";
constexpr std::string_view adapter_variant = "adapter";
constexpr std::string_view ranks_variant = "ranks";

/// Not weights, but a note in a packed folder that other loaders stumble over.
constexpr std::string_view packed_stopper = "packed-weights-are-not.safetensors";

/// The numbers in model-00002-of-00005.safetensors.
struct ShardNumber {
  std::string before;  ///< "model-"
  std::string after;   ///< "-of-00005.safetensors"
  std::size_t digits = 0;
  std::uint64_t number = 0;
  std::uint64_t total = 0;
};

/// The numbers in model-rank-1-part-0.safetensors.
struct RankPart {
  unsigned rank = 0;
  unsigned part = 0;

  auto operator<=>(const RankPart&) const = default;
};

/// The numbers in model-pp-1-tp-0-part-0.safetensors, which vLLM saves under pipeline parallelism.
struct StagePart {
  unsigned stage = 0;
  RankPart place;  ///< within the stage
};

struct WeightsName {
  std::string name;
  bool is_index = false;
  std::string variant;  ///< in lower case
};

/// Nothing unless the name is that of a safetensors file, packed or not, or an index. Any dotted suffix that
/// equals `wanted_variant` counts as a variant; otherwise only those that are known to be.
std::optional<WeightsName> classify_name(const std::string& name, std::string_view wanted_variant = {});

std::optional<ShardNumber> shard_number_in(std::string_view name);
std::optional<RankPart> rank_part_in(std::string_view name);
std::optional<StagePart> stage_part_in(std::string_view name);
std::string file_name_of(RankPart place, bool packed = false);
std::string file_name_of(StagePart place, bool packed = false);

/// Whether the name or path says that the file is packed.
bool is_packed_name(std::string_view name);

}  // namespace fst
