// The prefix codes of frames.
#pragma once

#include <array>
#include <cstdint>

#include "ops/frame_layout.hpp"

namespace fst {

using SymbolCounts = std::array<std::uint32_t, symbol_count>;

/// 0 for a symbol that has no code.
using CodeLengths = std::array<std::uint8_t, symbol_count>;

/// The complete code, no longer than `longest_code`, that gives these symbols the fewest bits.
CodeLengths best_code_lengths(const SymbolCounts& counts);

/// Whether no length is too great, and the codes fill the code space exactly.
bool is_complete(const CodeLengths& lengths);

/// The symbols that have a code, in the order of their codes.
struct CodeOrder {
  explicit CodeOrder(const CodeLengths& lengths);

  [[nodiscard]] const std::uint8_t* begin() const { return symbols_.data(); }
  [[nodiscard]] const std::uint8_t* end() const { return symbols_.data() + count_; }

 private:
  std::array<std::uint8_t, symbol_count> symbols_{};
  unsigned count_ = 0;
};

}  // namespace fst
