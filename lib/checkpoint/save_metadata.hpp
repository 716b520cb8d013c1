// What --save records in each file's metadata. docs/saved-ranks.md describes the format.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/file_name.hpp"
#include "checkpoint/origin.hpp"
#include "io/source.hpp"

namespace fst {

struct SaveMetadata {
  unsigned tp = 0;
  RankPart place;
  unsigned parts = 0;
  std::string set;
  std::string rank_digest;
  std::string settings;
  // What was done to the tensors that their names and types don't show, and that must not be done twice.
  bool vllm_layout = false;
  bool fnuz_cache_scales = false;
  /// If these ranks were saved from other ranks: a fingerprint of the first of those, unless it was
  /// elsewhere.
  std::string source_rank;
  Origins origins = Origins::unrecorded;  ///< set by parse_save_metadata()

  /// Whether the tensors are whole and under their own names, as in any other checkpoint.
  [[nodiscard]] bool is_unsplit() const { return tp == 1 && !vllm_layout; }

  /// Whether the other's ranks may be loaded beside these.
  [[nodiscard]] bool is_of_same_set(const SaveMetadata& other) const {
    return set == other.set && tp == other.tp &&
           (source_rank.empty() || other.source_rank.empty() || source_rank == other.source_rank);
  }
};

std::vector<MetadataEntry> entries_of(const SaveMetadata& saved);
std::string stored_crc_key(std::string_view tensor);

/// What --save recorded in a file. The inner value is absent if --save didn't write the file. The outer one
/// is absent if the file is damaged, which is for its loader to report.
std::optional<std::optional<SaveMetadata>> peek_save_metadata(const std::string& path,
                                                              const Source& source = local_source());

/// If --save wrote the file, fills in its `save_metadata` and its tensors' stored checksums and origins.
/// Throws Error (checkpoint) if the metadata is damaged or too new.
void parse_save_metadata(Header& header);

[[noreturn]] void refuse_save_metadata(const Header& header, std::string_view cause);

}  // namespace fst
