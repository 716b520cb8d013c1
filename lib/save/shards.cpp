#include "save/shards.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checkpoint/header.hpp"
#include "sys/fail.hpp"
#include "sys/json_writer.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::uint64_t header_budget = 64'000'000;
constexpr std::uint64_t data_alignment = 4 * KiB;

/// 64-bit FNV-1a. The ids it makes catch mix-ups, not forgeries.
class Fingerprint {
 public:
  void add(std::string_view text) {
    add(text.size());
    for (const char c : text) mix(static_cast<unsigned char>(c));
  }
  void add(std::uint64_t number) {
    for (unsigned shift = 0; shift < 64; shift += 8) mix((number >> shift) & 255);
  }
  [[nodiscard]] std::string hex() const { return fmt::format("{:016x}", state_); }

 private:
  void mix(std::uint64_t byte) { state_ = (state_ ^ byte) * 0x100000001b3; }

  std::uint64_t state_ = 0xcbf29ce484222325;
};

/// What an earlier save recorded, if the source is one.
std::string inherited_metadata(const Catalog& catalog, std::string_view key) {
  return catalog.saved_tp != 0 && !catalog.files.empty() ? shard_metadata(catalog.files[0].path, key) : "";
}

std::string settings_text(const Catalog& catalog, const Layout& layout, const Options& options) {
  std::vector<std::string> words;
  for (const auto& [name, value] : layout.settings) words.push_back(fmt::format("{}={}", name, value));
  for (const std::string& pattern : options.include) words.push_back("include=" + pattern);
  for (const std::string& pattern : options.exclude) words.push_back("exclude=" + pattern);
  const std::string earlier = inherited_metadata(catalog, "fst.settings");
  return earlier + (earlier.empty() || words.empty() ? "" : "; ") + join(words, " ");
}

std::string set_id(const Catalog& catalog, unsigned tp, std::string_view settings) {
  Fingerprint id;
  id.add(tp);
  id.add(settings);
  if (catalog.saved_tp != 0) {
    // Each host may hold only its own rank of the source, so the tensors it sees don't name the set.
    id.add(inherited_metadata(catalog, "fst.set"));
    return id.hex();
  }
  for (const SourceTensor& tensor : catalog.tensors) {
    id.add(tensor.name);
    id.add(name_of(tensor.dtype));
    id.add(tensor.shape.size());
    for (const std::uint64_t extent : tensor.shape) id.add(extent);
  }
  return id.hex();
}

/// At least what an output adds to a header: its name is there twice, and a byte's escape takes six.
std::uint64_t header_cost(const Output& output) {
  return (12 * output.name.size()) + (22 * output.shape.size()) + 160;
}

std::vector<Shard> fill_shards(const Layout& layout, std::uint64_t part_bytes) {
  std::vector<Shard> shards;
  std::uint32_t next = 0;
  for (const unsigned rank : layout.ranks) {
    shards.push_back({.rank = rank});
    std::uint64_t cost = 0;
    for (; next < layout.outputs.size() && layout.outputs[next].rank == rank; ++next) {
      const Output& output = layout.outputs[next];
      const bool fits = shards.back().data_bytes + output.bytes <= part_bytes &&
                        cost + header_cost(output) <= header_budget;
      if (!fits && !shards.back().outputs.empty()) {
        shards.push_back({.rank = rank, .part = shards.back().part + 1});
        cost = 0;
      }
      shards.back().outputs.push_back(next);
      shards.back().data_bytes += output.bytes;
      cost += header_cost(output);
    }
  }
  return shards;
}

}  // namespace

std::string Shard::file_name() const { return fmt::format("model-rank-{}-part-{}.safetensors", rank, part); }

std::string shard_metadata(const std::string& path, std::string_view key) {
  try {
    const Header header = read_header(path, true);
    const auto entry = std::ranges::find(header.metadata, key, &MetadataEntry::name);
    return entry != header.metadata.end() ? entry->value : "";
  } catch (const Error& error) {
    if (error.failure() != Failure::checkpoint) throw;
    return {};
  }
}

ShardSet::ShardSet(const Catalog& catalog, const Layout& layout, const Options& options,
                   std::uint64_t part_bytes)
    : layout_(layout),
      settings_(settings_text(catalog, layout, options)),
      shards_(fill_shards(layout, part_bytes)),
      places_(layout.outputs.size()) {
  id_ = set_id(catalog, layout.tp, settings_);
  const std::vector<std::uint32_t> blank_crcs(layout.outputs.size());
  for (std::uint32_t index = 0; index < shards_.size(); ++index) {
    Shard& shard = shards_[index];
    // Widest first aligns every tensor to its element size, with no gaps, which the format forbids.
    std::ranges::sort(shard.outputs, {}, [&](std::uint32_t output) {
      return std::pair(64 - bits_of(layout.outputs[output].dtype), output);
    });
    std::uint64_t offset = 0;
    for (const std::uint32_t output : shard.outputs) {
      places_[output] = {index, offset};
      offset += layout.outputs[output].bytes;
    }
    shard.data_offset = header(shard, blank_crcs).size();
    if (shard.data_offset > header_limit_bytes) {
      fail(Failure::usage,
           "tensor {} cannot be saved: its name and shape need a header over the format's limit of {} bytes. "
           "Leave it out with --exclude.",
           quote(layout.outputs[shard.outputs.at(0)].name), header_limit_bytes);
    }
  }
}

std::uint64_t ShardSet::total_bytes() const {
  std::uint64_t bytes = 0;
  for (const Shard& shard : shards_) bytes += shard.data_offset + shard.data_bytes;
  return bytes;
}

std::string ShardSet::header(const Shard& shard, std::span<const std::uint32_t> crcs) const {
  const auto siblings = std::ranges::equal_range(shards_, shard.rank, {}, &Shard::rank);
  Fingerprint digest;
  for (const Shard& sibling : siblings) {
    for (const std::uint32_t output : sibling.outputs) digest.add(crcs[output]);
  }

  JsonWriter json(0);
  json.begin_object().key("__metadata__").begin_object();
  json.field("format", "pt")
      .field("fst.version", "1")
      .field("fst.tp", std::to_string(layout_.tp))
      .field("fst.rank", std::to_string(shard.rank))
      .field("fst.part", std::to_string(shard.part))
      .field("fst.parts", std::to_string(siblings.size()))
      .field("fst.set", id_)
      .field("fst.rank_digest", digest.hex())
      .field("fst.settings", settings_);
  for (const std::uint32_t index : shard.outputs) {
    json.field(fmt::format("fst.crc32.{}", layout_.outputs[index].name), fmt::format("{:08x}", crcs[index]));
  }
  json.end();
  for (const std::uint32_t index : shard.outputs) {
    const Output& output = layout_.outputs[index];
    const std::uint64_t begin = places_[index].offset;
    json.key(output.name).begin_object().field("dtype", name_of(output.dtype)).field("shape", output.shape);
    json.key("data_offsets").begin_array().value(begin).value(begin + output.bytes).end().end();
  }

  std::uint64_t length = 0;
  std::string bytes = std::string(sizeof length, '\0') + json.finish();
  bytes.pop_back();  // the format pads with spaces, not with a newline
  bytes.resize(round_up(bytes.size(), data_alignment), ' ');
  length = bytes.size() - sizeof length;
  std::memcpy(bytes.data(), &length, sizeof length);
  return bytes;
}

}  // namespace fst
