// Where frames wait until it is their turn to be written.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "ops/frame.hpp"
#include "sys/file.hpp"

namespace fst {

using FrameBuffer = std::array<std::byte, frame_bytes>;

/// Numbered cells of a frame's size. The first are in memory, and the rest in a spool file that has no name.
/// Threads may work on different cells, or on different bytes of one, at the same time.
class FrameStore {
 public:
  using Cell = std::uint32_t;

  /// Memory is allocated, and the spool is made in `folder`, only when needed.
  FrameStore(std::uint64_t memory_bytes, std::filesystem::path folder);

  /// Its contents are left from its last use.
  [[nodiscard]] Cell take();
  void give_back(Cell cell);

  void write(Cell cell, std::uint32_t offset, std::span<const std::byte> bytes) const;
  void read(Cell cell, std::uint32_t offset, std::span<std::byte> into) const;

 private:
  [[nodiscard]] bool is_in_memory(Cell cell) const { return cell < memory_.size(); }
  [[nodiscard]] std::uint64_t spool_offset(Cell cell) const { return (cell - memory_.size()) * frame_bytes; }

  std::filesystem::path folder_;
  std::vector<std::unique_ptr<FrameBuffer>> memory_;
  File spool_for_writing_;
  File spool_for_reading_;
  std::mutex mutex_;
  Cell made_ = 0;
  // The last to come back is the first to go out, as it is the likeliest to be cached.
  std::vector<Cell> free_in_memory_;
  std::vector<Cell> free_in_spool_;
};

}  // namespace fst
