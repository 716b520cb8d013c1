#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "checkpoint/index.hpp"
#include "checkpoint/name_table.hpp"

namespace fst {

/// Lets an index decide which file supplies each tensor.
class IndexFilter {
 public:
  /// Throws Error (checkpoint) if the index takes a tensor from two files.
  IndexFilter(const Index& index, const std::string& index_path);

  /// Keeps of a file's tensors those that the index takes from it. Different files may be done at once.
  void apply(std::size_t file, std::vector<SourceTensor>& tensors);

  /// After every file: throws Error (checkpoint) if tensors are missing, and notes what was skipped.
  void finish(Diagnostics& diagnostics) const;

 private:
  struct Skipped {
    std::string tensor;
    std::size_t file = 0;
  };

  struct Outcome {
    std::vector<Skipped> stale;
    std::vector<Skipped> unindexed;
    std::uint64_t bytes = 0;
  };

  const Index& index_;
  std::string where_;
  NameTable<IndexEntry> table_;
  std::vector<std::uint8_t> found_;  ///< by entry; not bits, which threads could not share
  std::vector<Outcome> outcomes_;    ///< by file
};

}  // namespace fst
