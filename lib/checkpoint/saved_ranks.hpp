// Checkpoints that are already split into ranks: those of --save, and vLLM's sharded_state.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checkpoint/header.hpp"

namespace fst {

/// How a folder's file names number its ranks. Those of pipeline stages are counted as vLLM counts its
/// workers: all of the first stage, then all of the second.
class RankNames {
 public:
  /// Throws Error (checkpoint) if only some of the files are of stages.
  explicit RankNames(const std::vector<std::string>& paths);

  [[nodiscard]] bool has_stages() const { return ranks_a_stage_ != 0; }
  [[nodiscard]] unsigned stage_of(unsigned rank) const { return has_stages() ? rank / ranks_a_stage_ : 0; }
  [[nodiscard]] unsigned ranks_a_stage() const { return ranks_a_stage_; }
  [[nodiscard]] RankPart place_of(const std::string& path) const;
  [[nodiscard]] std::string file_of(RankPart place) const;

 private:
  unsigned ranks_a_stage_ = 0;
  bool packed_;  ///< as the first file is
};

/// Compares the stored checksums of tensors that ranks share. It catches mixtures that a set's id misses.
class CopyCheck {
 public:
  /// Takes tensors with known origins, rank by rank. Both arguments must outlive this object. Throws Error
  /// (checkpoint) if the last one of that name is the same part of the whole, with other values.
  void add(const SourceTensor& tensor, const std::string& path);

  /// All of a file's, if their origins are known.
  void add(const Header& header);

 private:
  std::unordered_map<std::string_view, std::pair<const SourceTensor*, const std::string*>> latest_;
};

/// Files named model-rank-R-part-P.safetensors, or model-pp-S-tp-R-part-P.safetensors. Any of them
/// may be packed instead.
class SavedRanks {
 public:
  SavedRanks(std::vector<std::string> paths, const Options& options, const Source& source);

  /// The files of this process's rank, or of every rank; by rank, then part.
  [[nodiscard]] const std::vector<std::string>& paths() const { return wanted_; }

  /// Checks that the headers of paths() are complete and belong together. Sets their tensors' ranks, and the
  /// catalog's saved_tp and only_rank.
  void check(std::vector<Header>& headers, Catalog& catalog) const;

 private:
  [[nodiscard]] unsigned guess_tp(Catalog& catalog) const;

  RankNames names_;
  unsigned given_tp_;
  std::optional<unsigned> rank_;
  std::vector<std::string> wanted_;
  std::vector<unsigned> ranks_found_;
  std::string unwanted_file_;  ///< the first file of a rank that is not wanted
};

}  // namespace fst
