#include "checkpoint/file_name.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

#include "checkpoint/packed.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::string_view decimal_digits = "0123456789";

std::string_view extension_of_weights(bool packed) { return packed ? packed_extension : ".safetensors"; }

bool strip_suffix(std::string& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.resize(text.size() - suffix.size());
  return true;
}

/// The variant in "model.fp16". Dots are common in other names too, as in "llama-3.1-8b".
std::string variant_in(std::string_view base, std::string_view wanted) {
  constexpr std::array<std::string_view, 3> library_stems = {"model", "diffusion_pytorch_model",
                                                             "pytorch_model"};
  constexpr std::array<std::string_view, 6> usual = {"fp32", "fp16", "bf16", "fp8", "ema", "non_ema"};
  if (base.starts_with("consolidated")) return "consolidated";
  if (base.starts_with("adapter_model") || base == "adapters") return std::string(adapter_variant);
  const std::size_t dot = base.rfind('.');
  if (dot == std::string_view::npos || dot + 1 == base.size()) return std::string(default_variant);
  const std::string_view suffix = base.substr(dot + 1);
  const bool named_by_library = std::ranges::count(library_stems, base.substr(0, dot)) > 0 &&
                                decimal_digits.find(suffix[0]) == std::string_view::npos;
  const bool is_variant = named_by_library || suffix == wanted || std::ranges::count(usual, suffix) > 0;
  return std::string(is_variant ? suffix : default_variant);
}

/// The numbers in model-LABEL-NUMBER-LABEL-NUMBER.safetensors or .fstpack, if all are below `limit`.
template <std::size_t Count>
std::optional<std::array<unsigned, Count>> labelled_numbers(std::string_view name,
                                                            const std::array<std::string_view, Count>& labels,
                                                            std::uint64_t limit) {
  const std::string_view extension = extension_of_weights(is_packed_name(name));
  if (!name.starts_with("model-") || !name.ends_with(extension)) return std::nullopt;
  const std::vector<std::string_view> words = split(name.substr(0, name.size() - extension.size()), '-');
  if (words.size() != 1 + (2 * Count)) return std::nullopt;
  std::array<unsigned, Count> numbers{};
  for (std::size_t i = 0; i < Count; ++i) {
    const auto number = parse_unsigned(words[2 + (2 * i)]);
    if (words[1 + (2 * i)] != labels[i] || !number || *number >= limit) return std::nullopt;
    numbers[i] = static_cast<unsigned>(*number);
  }
  return numbers;
}

}  // namespace

std::optional<WeightsName> classify_name(const std::string& name, std::string_view wanted_variant) {
  if (name == packed_stopper) return std::nullopt;
  if (rank_part_in(name) || stage_part_in(name)) return WeightsName{name, false, std::string(ranks_variant)};
  std::string base = lower(name);
  const auto erase = [&](std::string_view word) {
    const std::size_t at = (base + '.').rfind(std::string(word) + '.');
    if (at != std::string::npos) base.erase(at, word.size());
    return at != std::string::npos;
  };
  const bool is_index = strip_suffix(base, ".json");
  if (is_index) {
    if (!erase(".index") || !erase(".safetensors")) return std::nullopt;
  } else {
    if (!strip_suffix(base, ".safetensors") && !strip_suffix(base, ".sft") &&
        !strip_suffix(base, packed_extension))
      return std::nullopt;
    if (const auto shard = shard_number_in(base)) {
      const std::size_t rest =
          shard->after.find_first_not_of(decimal_digits, std::string_view("-of-").size());
      base = shard->before.substr(0, shard->before.size() - 1) +
             shard->after.substr(std::min(rest, shard->after.size()));
    }
    erase(".safetensors");  // as in model.safetensors-00001-of-00002.safetensors
  }
  return WeightsName{name, is_index, variant_in(base, wanted_variant)};
}

std::optional<ShardNumber> shard_number_in(std::string_view name) {
  constexpr std::string_view of = "-of-";
  const std::size_t middle = name.rfind(of);
  if (middle == std::string_view::npos) return std::nullopt;
  const std::size_t first = name.substr(0, middle).find_last_not_of(decimal_digits) + 1;
  const std::string_view rest = name.substr(middle + of.size());
  const auto number = parse_unsigned(name.substr(first, middle - first));
  const auto total = parse_unsigned(rest.substr(0, rest.find_first_not_of(decimal_digits)));
  if (!number || !total) return std::nullopt;
  return ShardNumber{std::string(name.substr(0, first)), std::string(name.substr(middle)), middle - first,
                     *number, *total};
}

std::string file_name_of(RankPart place, bool packed) {
  return fmt::format("model-rank-{}-part-{}{}", place.rank, place.part, extension_of_weights(packed));
}

std::string file_name_of(StagePart place, bool packed) {
  return fmt::format("model-pp-{}-tp-{}-part-{}{}", place.stage, place.place.rank, place.place.part,
                     extension_of_weights(packed));
}

bool is_packed_name(std::string_view name) { return name.ends_with(packed_extension); }

std::optional<RankPart> rank_part_in(std::string_view name) {
  const auto numbers = labelled_numbers<2>(name, {"rank", "part"}, INT32_MAX);
  if (!numbers) return std::nullopt;
  return RankPart{(*numbers)[0], (*numbers)[1]};
}

std::optional<StagePart> stage_part_in(std::string_view name) {
  // The limit lets one number count all stages' ranks.
  const auto numbers = labelled_numbers<3>(name, {"pp", "tp", "part"}, INT16_MAX);
  if (!numbers) return std::nullopt;
  return StagePart{(*numbers)[0], {(*numbers)[1], (*numbers)[2]}};
}

}  // namespace fst
