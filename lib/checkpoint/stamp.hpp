// What --save records in each file's metadata. docs/saving.md describes the format.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/file_name.hpp"

namespace fst {

struct Header;
struct MetadataEntry;

struct Stamp {
  unsigned tp = 0;
  RankPart place;
  unsigned parts = 0;
  std::string set;
  std::string rank_digest;
  std::string settings;
  // What was done to the tensors that their names and types don't show, and that must not be done twice.
  bool vllm_layout = false;
  bool fnuz_cache_scales = false;

  /// Whether the tensors are whole and under their own names, as in any other checkpoint.
  [[nodiscard]] bool is_unsplit() const { return tp == 1 && !vllm_layout; }
};

std::vector<MetadataEntry> metadata_of(const Stamp& stamp);
std::string stored_crc_key(std::string_view tensor);

/// A file's stamp, which is empty if --save didn't write it. Nothing at all if the file is damaged, which is
/// for its loader to report.
std::optional<std::optional<Stamp>> peek_stamp(const std::string& path);

/// Gives a file that --save wrote its stamp, and its tensors their stored checksums. Leaves others alone.
/// Throws Error (checkpoint) if the stamp is damaged or too new.
void apply_stamp(Header& header);

[[noreturn]] void refuse_stamp(const Header& header, std::string_view cause);

}  // namespace fst
