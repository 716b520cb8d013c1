#include "checkpoint/save_metadata.hpp"

#include <algorithm>

#include "checkpoint/crc_text.hpp"
#include "checkpoint/header.hpp"
#include "checkpoint/name_table.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::uint64_t saved_format_version = 1;

const std::string* metadata_value(const Header& header, std::string_view name) {
  const auto found = std::find_if(header.metadata.rbegin(), header.metadata.rend(),
                                  [&](const MetadataEntry& entry) { return entry.name == name; });
  return found == header.metadata.rend() ? nullptr : &found->value;
}

std::optional<SaveMetadata> save_metadata_of(const Header& header) {
  if (metadata_value(header, "fst.version") == nullptr) return std::nullopt;
  const auto text = [&](std::string_view name) {
    const std::string* value = metadata_value(header, name);
    if (value == nullptr || value->empty())
      refuse_save_metadata(header, fmt::format("its metadata has no {}", name));
    return *value;
  };
  const auto number = [&](std::string_view name, std::uint64_t least, std::uint64_t most = INT32_MAX) {
    const std::optional<std::uint64_t> value = parse_unsigned(text(name));
    if (!value || *value < least || *value > most) {
      refuse_save_metadata(
          header, fmt::format("its metadata has {} for {}, which is not possible", quote(text(name)), name));
    }
    return static_cast<unsigned>(*value);
  };
  if (const unsigned version = number("fst.version", 1); version > saved_format_version) {
    fail(Failure::checkpoint,
         "{} was saved in format version {}, newer than the {} that this fst reads. Upgrade fst.",
         printable(header.file.path), version, saved_format_version);
  }
  const auto optional_text = [&](std::string_view name) {
    const std::string* value = metadata_value(header, name);
    return value == nullptr ? "" : *value;
  };
  const unsigned tp = number("fst.tp", 1);
  const unsigned parts = number("fst.parts", 1);
  return SaveMetadata{tp,
                      {number("fst.rank", 0, tp - 1), number("fst.part", 0, parts - 1)},
                      parts,
                      text("fst.set"),
                      text("fst.rank_digest"),
                      optional_text("fst.settings"),
                      optional_text("fst.layout") == "vllm",
                      optional_text("fst.cache_scales") == "fnuz",
                      optional_text("fst.source_rank")};
}

}  // namespace

std::vector<MetadataEntry> entries_of(const SaveMetadata& saved) {
  std::vector<MetadataEntry> metadata = {{"fst.version", std::to_string(saved_format_version)},
                                         {"fst.tp", std::to_string(saved.tp)},
                                         {"fst.rank", std::to_string(saved.place.rank)},
                                         {"fst.part", std::to_string(saved.place.part)},
                                         {"fst.parts", std::to_string(saved.parts)},
                                         {"fst.set", saved.set},
                                         {"fst.rank_digest", saved.rank_digest},
                                         {"fst.settings", saved.settings}};
  if (saved.vllm_layout) metadata.push_back({"fst.layout", "vllm"});
  if (saved.fnuz_cache_scales) metadata.push_back({"fst.cache_scales", "fnuz"});
  if (!saved.source_rank.empty()) metadata.push_back({"fst.source_rank", saved.source_rank});
  return metadata;
}

std::string stored_crc_key(std::string_view tensor) { return std::string("fst.crc32.").append(tensor); }

std::optional<std::optional<SaveMetadata>> peek_save_metadata(const std::string& path, const Source& source) {
  try {
    return save_metadata_of(read_header(path, true, source));
  } catch (const Error& error) {
    if (error.failure() == Failure::system && &source != &local_source()) throw;  // a server has failed
    return std::nullopt;
  }
}

void parse_save_metadata(Header& header) {
  header.save_metadata = save_metadata_of(header);
  if (!header.save_metadata) return;
  NameTable table(header.metadata);
  for (std::size_t i = 0; i < header.metadata.size(); ++i) table.put(i);
  for (SourceTensor& tensor : header.tensors) {
    const std::optional<std::size_t> entry = table.find(stored_crc_key(tensor.name));
    if (entry) tensor.stored_crc = parse_crc(header.metadata[*entry].value);
    if (!tensor.stored_crc)
      refuse_save_metadata(header, fmt::format("tensor {} has no valid stored checksum", quote(tensor.name)));
  }
  header.save_metadata->origins = parse_origins(header);
}

void refuse_save_metadata(const Header& header, std::string_view cause) {
  fail(Failure::checkpoint, "{}: {}. Save the ranks again from the original checkpoint.",
       printable(header.file.path), cause);
}

}  // namespace fst
