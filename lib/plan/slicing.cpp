#include "plan/slicing.hpp"

#include <numeric>

#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst::plan {
namespace {

using Unit = Segment::Unit;

constexpr std::uint64_t vocabulary_multiple = 64;
constexpr unsigned largest_tp = 1024;

/// One segment in its own units, or the reason why `tp` ranks can't share it.
std::optional<std::string> share_units(Unit unit, std::uint64_t count, unsigned tp, Strip& strip) {
  strip.length = count / tp;
  const bool divides = count % tp == 0;
  switch (unit) {
    case Unit::share: break;
    case Unit::heads:
      if (!divides) return fmt::format("its {} attention heads don't divide by {}", count, tp);
      break;
    case Unit::kv_heads:
      if (divides) break;
      if (tp % count != 0) {
        return fmt::format("its {} key-value heads neither divide by {} nor go evenly into it", count, tp);
      }
      strip.length = 1;
      strip.ranks_a_piece = static_cast<unsigned>(tp / count);
      break;
    case Unit::intermediate: strip.length = divide_up(count, tp); break;
    case Unit::vocabulary: {
      const std::uint64_t padded = round_up(count, vocabulary_multiple);
      if (padded % tp != 0)
        return fmt::format("its vocabulary, padded to {}, doesn't divide by {}", padded, tp);
      strip.length = padded / tp;
      break;
    }
    case Unit::experts:
      if (count < tp) return fmt::format("the layer has only {}", format_count(count, "expert"));
      strip.longer_pieces = static_cast<unsigned>(count % tp);
      break;
  }
  return std::nullopt;
}

}  // namespace

std::vector<Slicer::Counted> Slicer::count(const Cut& cut, std::string_view tensor) const {
  const auto needed = [&](std::optional<std::uint64_t> value, std::string_view key) {
    if (value) return *value;
    fail(Failure::usage,
         "Splitting {} needs {} from the model's config. Put a config.json that has it beside the "
         "checkpoint, or give --rules that don't need it.",
         quote(tensor), key);
  };
  std::vector<Counted> counted;
  std::uint64_t heads = 0;
  std::uint64_t head_size = 1;
  for (const auto& [unit, size] : *cut.segments) {
    std::uint64_t number = unit == Unit::share ? size : cut.extent;
    if (unit == Unit::heads) number = needed(config_.heads(), "num_attention_heads");
    if (unit == Unit::kv_heads) number = needed(config_.kv_heads(), "num_key_value_heads");
    if (unit == Unit::intermediate) {
      number = divide_up(needed(config_.intermediate_size(), "intermediate_size"), cut.group);
    }
    if (unit == Unit::heads || unit == Unit::kv_heads) heads += number;
    if (unit == Unit::kv_heads) head_size = config_.head_size().value_or(1);
    counted.push_back({unit, number});
  }
  if (cut.unpacked && heads > 0 && cut.extent % (heads * head_size) != 0) {
    fail(
        Failure::usage,
        "{} has {} outputs, which don't make the {}{} that the config gives it, so a cut could fall inside a "
        "head. Check that the config is this model's.",
        quote(tensor), cut.extent, format_count(heads, "head"),
        head_size > 1 ? fmt::format(" of {}", head_size) : "");
  }
  return counted;
}

std::optional<std::string> Slicer::share(const Cut& cut, std::vector<Counted> segments, unsigned tp,
                                         Slicing& slicing) {
  std::uint64_t units = 0;
  for (Counted& segment : segments) {
    if (segment.unit == Unit::share) segment.count *= tp;
    units += segment.count;
  }
  const std::uint64_t common = std::gcd(units, cut.extent);
  const std::uint64_t step_units = units / common;
  const std::uint64_t step_values = cut.extent / common;
  slicing.zero_filled = segments[0].unit == Unit::vocabulary;

  std::uint64_t first = 0;
  for (const auto& [unit, count] : segments) {
    Strip strip{{first, first + count}};
    if (auto reason = share_units(unit, count, tp, strip)) return reason;
    first += count;
    // Every boundary is the segment's start plus a multiple of the length, or else the segment's end.
    for (std::uint64_t* edge : {&strip.length, &strip.whole.begin, &strip.whole.end}) {
      if (*edge % step_units != 0) {
        return fmt::format("a rank's share of its dimension of {} would not be a whole number", cut.extent);
      }
      const std::uint64_t values = *edge / step_units * step_values;
      const bool at_end = values == cut.extent && !(slicing.zero_filled && edge == &strip.length);
      if (values % cut.block != 0 && !at_end) {
        return fmt::format("its weight would be cut at {}, inside a quantisation block of {}", values,
                           cut.block);
      }
      *edge = divide_up(values, cut.block);
      if (*edge % cut.multiple != 0) return fmt::format("a cut at {} would fall inside a packed byte", *edge);
    }
    if (strip.longer_pieces > 0 && cut.multiple > 1) return "a cut would fall inside a packed byte";
    slicing.strips.push_back(strip);
  }
  return std::nullopt;
}

const Slicing* Slicer::slice(const Cut& cut, std::string_view tensor, std::span<const std::uint64_t> shape) {
  const auto [entry, is_new] = known_.try_emplace(cut);
  Known& known = entry->second;
  if (is_new) {
    known.segments = count(cut, tensor);
    const auto reason = share(cut, known.segments, tp_, known.slicing);
    if (reason && first_failure_.empty()) {
      first_failure_ =
          fmt::format("{} {} cannot be split for --tp {}: {}", quote(tensor),
                      format_shape(shape.first(std::min<std::size_t>(shape.size(), 8))), tp_, *reason);
    }
  }
  return &known.slicing;
}

void Slicer::check() const {
  if (first_failure_.empty()) return;
  std::vector<std::string> sizes = {"1"};
  for (unsigned tp = 2; tp <= largest_tp; ++tp) {
    const auto fails = [&](const auto& entry) {
      Slicing unused;
      return share(entry.first, entry.second.segments, tp, unused).has_value();
    };
    if (std::ranges::none_of(known_, fails)) sizes.push_back(std::to_string(tp));
  }
  fail(Failure::usage, "{}. TP sizes that work: {}.", first_failure_, join(sizes, ", ", 24));
}

}  // namespace fst::plan
