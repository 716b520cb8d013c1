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
  /// Claims whose first-to-last spans are joined by overlaps, so that their rows must be compared.
  struct Group {
    std::uint64_t end = 0;
    std::vector<Claim> claims;
  };

  void check_device(const Device& device, const std::vector<Claim>& claims) const;
  void check_rows(const std::vector<Claim>& claims) const;

  std::string checkpoint_;
  std::map<std::uint64_t, Group> groups_;  ///< by first address; no two overlap
};

}  // namespace fst
