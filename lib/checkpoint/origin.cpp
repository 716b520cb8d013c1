#include "checkpoint/origin.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <span>
#include <unordered_map>

#include "checkpoint/digest.hpp"
#include "checkpoint/header.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::string_view origins_key = "fst.origins";
constexpr std::string_view origins_version = "1:";
constexpr std::string_view origin_key_start = "fst.origin.";
constexpr std::string_view nothing_of_whole = "none";
/// Leaves room to count bits, and to add two positions.
constexpr std::uint64_t most_whole_elements = std::uint64_t{1} << 56;

std::array<std::uint64_t, 6> numbers_of(const Patch& patch) {
  return {patch.rows, patch.cols, patch.from, patch.from_pitch, patch.to, patch.to_pitch};
}

std::string text_of(const Origin& origin) {
  if (!origin.whole_shape) return std::string(nothing_of_whole);
  std::string text = fmt::format("{}", fmt::join(*origin.whole_shape, ","));
  for (const Patch& patch : origin.patches) text += fmt::format(";{}", fmt::join(numbers_of(patch), ","));
  return text;
}

/// The record's digest is the sum of these, since tools that copy a file may reorder its tensors.
std::uint64_t digest_term(std::string_view tensor, std::string_view text) {
  return Digest().add(tensor).add(text).value();
}

std::string record_stamp(std::uint64_t digest) { return fmt::format("{}{:016x}", origins_version, digest); }

std::optional<std::vector<std::uint64_t>> parse_numbers(std::string_view text) {
  std::vector<std::uint64_t> numbers;
  if (text.empty()) return numbers;
  for (const std::string_view word : split(text, ',')) {
    const std::optional<std::uint64_t> number = parse_unsigned(word);
    if (!number || *number > most_whole_elements) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

/// Null if the text is malformed.
std::shared_ptr<const Origin> parse_origin(std::string_view text) {
  Origin origin;
  if (text == nothing_of_whole) return std::make_shared<const Origin>(origin);
  for (const std::string_view field : split(text, ';')) {
    const auto numbers = parse_numbers(field);
    if (!numbers || (origin.whole_shape && numbers->size() != numbers_of({}).size())) return nullptr;
    const std::vector<std::uint64_t>& n = *numbers;
    if (origin.whole_shape) {
      origin.patches.push_back({n[0], n[1], n[2], n[3], n[4], n[5]});
    } else {
      origin.whole_shape = n;
    }
  }
  return std::make_shared<const Origin>(std::move(origin));
}

bool reads_within(const Patch& patch, std::uint64_t count) {
  if (patch.rows == 0 || patch.cols == 0 || patch.from_pitch < patch.cols) return false;
  return patch.from + patch.cols <= count &&
         patch.rows - 1 <= (count - patch.from - patch.cols) / patch.from_pitch;
}

bool fits(const Origin& origin, const SourceTensor& tensor) {
  if (!origin.whole_shape) return true;
  std::uint64_t whole_count = 1;
  for (const std::uint64_t extent : *origin.whole_shape) {
    if (extent != 0 && whole_count > most_whole_elements / extent) return false;
    whole_count *= extent;
  }
  const auto is_whole_bytes = [&](std::uint64_t elements) {
    return elements * bits_of(tensor.dtype) % 8 == 0;
  };
  const std::uint64_t count = element_count(tensor.shape);
  std::uint64_t filled = 0;
  for (const Patch& patch : origin.patches) {
    if (!reads_within(patch, whole_count) || !reads_within(patch.reversed(), count)) return false;
    filled += patch.rows * patch.cols;
    const auto numbers = numbers_of(patch);
    if (filled > count || !std::ranges::all_of(std::span(numbers).subspan(1), is_whole_bytes)) return false;
  }
  return true;
}

}  // namespace

void OriginRecord::add(std::string_view tensor, const std::optional<Origin>& origin) {
  if (origin) metadata_.push_back({std::string(origin_key_start).append(tensor), text_of(*origin)});
  digest_ += digest_term(tensor, origin ? std::string_view(metadata_.back().value) : "");
}

void OriginRecord::finish() { metadata_.push_back({std::string(origins_key), record_stamp(digest_)}); }

std::uint64_t header_bytes_of(const Origin& origin) { return text_of(origin).size() + 32; }

Origins parse_origins(Header& header) {
  std::string_view stamp;
  std::unordered_map<std::string_view, std::string_view> texts;
  for (const auto& [name, value] : header.metadata) {
    if (name == origins_key) stamp = value;
    if (name.starts_with(origin_key_start))
      texts[std::string_view(name).substr(origin_key_start.size())] = value;
  }
  if (!stamp.starts_with(origins_version)) return Origins::unrecorded;

  std::unordered_map<std::string_view, std::shared_ptr<const Origin>> parsed;  // most tensors share theirs
  std::uint64_t digest = 0;
  for (SourceTensor& tensor : header.tensors) {
    const auto found = texts.find(tensor.name);
    digest += digest_term(tensor.name, found == texts.end() ? "" : found->second);
    if (found == texts.end()) continue;
    std::shared_ptr<const Origin>& origin = parsed[found->second];
    if (!origin) origin = parse_origin(found->second);
    if (!origin || !fits(*origin, tensor)) return Origins::damaged;
    tensor.origin = origin;
  }
  return stamp == record_stamp(digest) ? Origins::known : Origins::damaged;
}

}  // namespace fst
