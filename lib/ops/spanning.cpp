#include "ops/spanning.hpp"

#include <algorithm>

#include "sys/numbers.hpp"

namespace fst {

void append_spanning(std::vector<Op>& ops, Op op, std::uint64_t rows, std::uint64_t cols,
                     std::uint64_t pitch) {
  constexpr std::uint64_t most = 1 << 28;
  if (cols == 0) return;
  const std::uint64_t band = std::max<std::uint64_t>(1, most / cols);
  op.src_pitch = op.dst_pitch = pitch;
  for (std::uint64_t row = 0; row < rows; row += band) {
    for (std::uint64_t col = 0; col < cols; col += most) {
      Op& piece = ops.emplace_back(op);
      const std::uint64_t offset = (row * pitch) + (col * element_bytes(op.from));
      if (op.src != nullptr) piece.src += offset;
      if (op.dst != nullptr) piece.dst += offset;
      piece.rows = static_cast<std::uint32_t>(std::min(band, rows - row));
      piece.cols = static_cast<std::uint32_t>(std::min(most, cols - col));
    }
  }
}

}  // namespace fst
