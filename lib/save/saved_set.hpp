// Which file each saved tensor goes to, and the headers of those files.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "fst/options.hpp"
#include "plan/layout.hpp"
#include "plan/origins.hpp"

namespace fst {

/// One model-rank-R-part-P.safetensors, or .fstpack.
struct SavedFile {
  unsigned rank = 0;
  unsigned part = 0;
  std::vector<std::uint32_t> outputs;  ///< in the order of their data
  std::uint64_t data_offset = 0;       ///< the size of its safetensors header
  std::uint64_t data_bytes = 0;        ///< unpacked
  bool packed = false;

  [[nodiscard]] std::string file_name() const { return file_name_of(RankPart{rank, part}, packed); }
  [[nodiscard]] std::uint64_t plain_bytes() const { return data_offset + data_bytes; }
};

/// Where an output's first byte goes.
struct SavedPlace {
  std::uint32_t saved_file = 0;  ///< index in SavedSet::saved_files()
  std::uint64_t offset = 0;      ///< from the start of the file's data
};

class SavedSet {
 public:
  /// A file holds at most `part_bytes` of data, or one larger tensor. The catalog and the layout must outlive
  /// the set. If there are several ranks, it reads samples of the source.
  SavedSet(const Catalog& catalog, const Layout& layout, const Options& options, std::uint64_t part_bytes);

  /// Equal in all processes that save ranks of the same source with the same settings.
  [[nodiscard]] const std::string& id() const { return shared_metadata_.set; }
  /// Whether a file that another process saved is of this set.
  [[nodiscard]] bool includes(const SaveMetadata& saved) const {
    return shared_metadata_.is_of_same_set(saved);
  }
  /// What the files will lack of the source's metadata.
  [[nodiscard]] const Diagnostics& diagnostics() const { return diagnostics_; }
  [[nodiscard]] const std::vector<SavedFile>& saved_files() const {
    return saved_files_;
  }  ///< by rank, then part
  [[nodiscard]] SavedPlace place_of(std::uint32_t output) const { return places_[output]; }
  [[nodiscard]] std::uint64_t plain_bytes() const;  ///< of all the files, if they are not packed

  /// All that precedes the file's data. Its length doesn't depend on the outputs' checksums, `crcs`.
  [[nodiscard]] std::string header(const SavedFile& saved_file, std::span<const std::uint32_t> crcs) const;

 private:
  const Layout& layout_;
  Diagnostics diagnostics_;
  std::vector<MetadataEntry> kept_metadata_;
  std::multimap<unsigned, MetadataEntry> vllm_metadata_;  ///< by rank
  SaveMetadata shared_metadata_;                          ///< without what differs from file to file
  std::optional<OriginFinder> origins_;                   ///< absent if the ranks can't or needn't be merged
  std::vector<SavedFile> saved_files_;
  std::vector<SavedPlace> places_;
};

/// Whether the outputs are fused: by --layout vllm, now or in an earlier save, or by vLLM itself.
bool has_vllm_layout(const Catalog& catalog, const Layout& layout);

}  // namespace fst
