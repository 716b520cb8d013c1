#pragma once

#include <cstddef>
#include <cstdint>

namespace fst {

/// Rows of an output, packed in host memory. Row r belongs at byte `offset + r * pitch` of the output's
/// unpadded bytes.
struct OutputRows {
  std::uint32_t output = 0;  ///< index in Layout::outputs
  const std::byte* data = nullptr;
  std::uint64_t rows = 1;
  std::uint64_t row_bytes = 0;
  std::uint64_t offset = 0;
  std::uint64_t pitch = 0;
};

/// Takes loaded bytes, from several threads and in any order. Each comes at most once; the rest are zero.
class Sink {
 public:
  virtual ~Sink() = default;
  virtual void write(const OutputRows& rows) = 0;
};

}  // namespace fst
