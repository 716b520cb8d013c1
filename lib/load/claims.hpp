// The guard on the caller's memory: every byte to be written is on the right device, and is written once.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "backends/backend.hpp"
#include "sys/numbers.hpp"

namespace fst {

struct Claim {
  Extent memory;  ///< not empty, and with rows that don't overlap; the offset is an address
  std::string_view tensor;
};

class Claims {
 public:
  /// Messages name the checkpoint.
  explicit Claims(std::string checkpoint) : checkpoint_(std::move(checkpoint)) {}

  /// Takes all of the claims, or throws Error (usage) and takes none. Rows of different claims may
  /// interleave.
  void add(const Device& device, std::vector<Claim> claims);

  void clear() { groups_.clear(); }

 private:
  /// The usual reason for interleaved rows: different columns of one matrix. Seeing that takes no look at the
  /// rows.
  struct Columns {
    std::uint64_t pitch = 0;                      ///< 0 if the claims are not of that kind
    std::map<std::uint64_t, std::uint64_t> ends;  ///< by first byte in a row; the last may wrap round

    [[nodiscard]] bool admit(const Extent& memory) const;
  };

  /// Claims whose spans, from the first byte to the last, are joined by overlaps.
  struct Group {
    std::uint64_t end = 0;
    std::vector<Claim> claims;
    Columns columns;
  };
  using Groups = std::map<std::uint64_t, Group>;

  /// A group in the making: the earlier groups that it replaces, and what it adds to the largest of them.
  struct Merger {
    Range span;
    std::vector<Groups::iterator> replaced;
    Group* kept = nullptr;
    std::vector<Claim> added;
    Columns columns;  ///< of `added`
  };

  std::vector<Merger> merge_spans(const std::vector<Claim>& sorted);
  void check_overlap(Merger& merger) const;
  void check_device(const Device& device, const std::vector<Claim>& claims) const;
  void check_rows(const std::vector<Claim>& claims) const;

  std::string checkpoint_;
  Groups groups_;  ///< by first address; no two overlap
};

}  // namespace fst
