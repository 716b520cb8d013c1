#include "save/saved_set.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "checkpoint/digest.hpp"
#include "checkpoint/header.hpp"
#include "save/kept_metadata.hpp"
#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"
#include "verify/fingerprint.hpp"

namespace fst {
namespace {

constexpr std::uint64_t header_budget = 64'000'000;
constexpr std::uint64_t data_alignment = 4 * KiB;

/// A list may hold thousands of names, and every saved file records it, so a digest stands for them.
/// Their order and repetitions change no byte, and therefore don't count.
std::string names_setting(std::span<const std::string> names) {
  const std::set<std::string_view> distinct(names.begin(), names.end());
  Digest digest;
  for (const std::string_view name : distinct) digest.add(name);
  return fmt::format("names={}:{}", distinct.size(), digest.hex());
}

std::string settings_text(const Catalog& catalog, const Layout& layout, const Options& options) {
  std::vector<std::string> words;
  if (catalog.saved_tp != 0 && !keeps_saved_ranks(catalog, options)) words.emplace_back("merged=true");
  for (const auto& [name, value] : layout.settings) words.push_back(fmt::format("{}={}", name, value));
  for (const std::string& pattern : options.include) words.push_back("include=" + pattern);
  for (const std::string& pattern : options.exclude) words.push_back("exclude=" + pattern);
  if (options.names) words.push_back(names_setting(*options.names));
  const std::string earlier = catalog.save_metadata ? catalog.save_metadata->settings : "";
  return earlier + (earlier.empty() || words.empty() ? "" : "; ") + join(words, " ");
}

std::string set_id(const Catalog& catalog, const Options& options, unsigned tp, std::string_view settings) {
  Digest id;
  id.add(tp);
  id.add(settings);
  // The parts of a single rank are held together by its digest.
  if (tp > 1) id.add(fingerprint_of(catalog, options));
  if (catalog.saved_tp != 0) {
    // Each host may hold only its own rank of the source, so the tensors it sees don't name the set.
    id.add(catalog.save_metadata ? catalog.save_metadata->set : "");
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

/// At least what an output adds to a header: its name is there twice, or thrice with an origin, and a byte's
/// escape takes six.
std::uint64_t header_cost(const Output& output, const std::optional<OriginFinder>& origins) {
  const std::optional<Origin> origin = origins ? origins->origin_of(output) : std::nullopt;
  return (12 * output.name.size()) + (22 * output.shape.size()) + 160 +
         (origin ? (6 * output.name.size()) + header_bytes_of(*origin) : 0);
}

std::optional<OriginFinder> origins_to_record(const Catalog& catalog, const Layout& layout) {
  const bool are_known =
      catalog.saved_tp == 0 || (catalog.save_metadata && catalog.save_metadata->origins == Origins::known);
  if (layout.tp == 1 || has_vllm_layout(catalog, layout) || !are_known) return std::nullopt;
  return OriginFinder(catalog, layout);
}

std::vector<SavedFile> fill_files(const Layout& layout, const std::optional<OriginFinder>& origins,
                                  std::uint64_t part_bytes) {
  std::vector<SavedFile> saved_files;
  std::uint32_t next = 0;
  for (const unsigned rank : layout.ranks) {
    saved_files.push_back({.rank = rank});
    std::uint64_t cost = 0;
    for (; next < layout.outputs.size() && layout.outputs[next].rank == rank; ++next) {
      const Output& output = layout.outputs[next];
      const std::uint64_t own_cost = header_cost(output, origins);
      const bool fits =
          saved_files.back().data_bytes + output.bytes <= part_bytes && cost + own_cost <= header_budget;
      if (!fits && !saved_files.back().outputs.empty()) {
        saved_files.push_back({.rank = rank, .part = saved_files.back().part + 1});
        cost = 0;
      }
      saved_files.back().outputs.push_back(next);
      saved_files.back().data_bytes += output.bytes;
      cost += own_cost;
    }
  }
  return saved_files;
}

}  // namespace

bool has_vllm_layout(const Catalog& catalog, const Layout& layout) {
  return layout.fused || (catalog.save_metadata ? catalog.save_metadata->vllm_layout : catalog.saved_tp != 0);
}

SavedSet::SavedSet(const Catalog& catalog, const Layout& layout, const Options& options,
                   std::uint64_t part_bytes)
    : layout_(layout),
      kept_metadata_(kept_metadata(catalog, layout, diagnostics_)),
      vllm_metadata_(kept_vllm_metadata(catalog, layout, options)),
      shared_metadata_{.tp = layout.tp,
                       .settings = settings_text(catalog, layout, options),
                       .vllm_layout = has_vllm_layout(catalog, layout),
                       .fnuz_cache_scales = options.fp8 == Fp8::fnuz || has_fnuz_cache_scales(catalog)},
      origins_(origins_to_record(catalog, layout)),
      saved_files_(fill_files(layout, origins_, part_bytes)),
      places_(layout.outputs.size()) {
  shared_metadata_.set = set_id(catalog, options, layout.tp, shared_metadata_.settings);
  if (const auto first_rank = fingerprint_of_first_rank(catalog, options))
    shared_metadata_.source_rank = fmt::format("{:08x}", *first_rank);
  const std::vector<std::uint32_t> blank_crcs(layout.outputs.size());
  for (std::uint32_t index = 0; index < saved_files_.size(); ++index) {
    SavedFile& saved_file = saved_files_[index];
    saved_file.packed = options.pack;
    // This aligns every tensor to its element size with no gaps, which the format forbids. Nearly all stay in
    // the order in which they are read, so a packed file can be written as they come.
    std::ranges::sort(saved_file.outputs, {}, [&](std::uint32_t output) {
      const Output& tensor = layout.outputs[output];
      return std::pair(tensor.bytes % group_bytes == 0 ? 0 : 65 - bits_of(tensor.dtype), output);
    });
    std::uint64_t offset = 0;
    for (const std::uint32_t output : saved_file.outputs) {
      places_[output] = {index, offset};
      offset += layout.outputs[output].bytes;
    }
    saved_file.data_offset = header(saved_file, blank_crcs).size();
    if (saved_file.data_offset > header_limit_bytes) {
      fail(Failure::usage,
           "tensor {} cannot be saved: its name and shape need a header over the format's limit of {} bytes. "
           "Leave it out with --exclude.",
           quote(layout.outputs[saved_file.outputs.at(0)].name), header_limit_bytes);
    }
  }
}

std::uint64_t SavedSet::plain_bytes() const {
  std::uint64_t bytes = 0;
  for (const SavedFile& saved_file : saved_files_) bytes += saved_file.plain_bytes();
  return bytes;
}

std::string SavedSet::header(const SavedFile& saved_file, std::span<const std::uint32_t> crcs) const {
  const auto siblings = std::ranges::equal_range(saved_files_, saved_file.rank, {}, &SavedFile::rank);
  Digest digest;
  for (const SavedFile& sibling : siblings) {
    for (const std::uint32_t output : sibling.outputs) digest.add(crcs[output]);
  }

  SaveMetadata saved = shared_metadata_;
  saved.place = {saved_file.rank, saved_file.part};
  saved.parts = siblings.size();
  saved.rank_digest = digest.hex();

  std::vector<MetadataEntry> metadata = kept_metadata_;
  std::ranges::move(entries_of(saved), std::back_inserter(metadata));
  for (auto [entry, end] = vllm_metadata_.equal_range(saved_file.rank); entry != end; ++entry)
    metadata.push_back(entry->second);
  std::vector<HeaderEntry> tensors;
  for (const std::uint32_t index : saved_file.outputs) {
    const Output& output = layout_.outputs[index];
    metadata.push_back({stored_crc_key(output.name), fmt::format("{:08x}", crcs[index])});
    tensors.push_back({output.name, output.dtype, output.shape});
  }
  if (origins_) {
    OriginRecord record(metadata);
    for (const std::uint32_t index : saved_file.outputs)
      record.add(layout_.outputs[index].name, origins_->origin_of(layout_.outputs[index]));
    record.finish();
  }
  return encode_header(tensors, metadata, data_alignment);
}

}  // namespace fst
