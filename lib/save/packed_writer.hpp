#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "save/data_writer.hpp"

namespace fst {

/// No data packs to less, since at most 8 bits of every 16 are coded, and a code has at least one.
constexpr std::uint64_t least_packed_bytes(std::uint64_t data_bytes) { return data_bytes / 16 * 9; }

struct PackedWriting {
  /// Whether only the bytes of the layout's rectangles will come, and not the zeros between them.
  bool only_rectangles = false;
  /// For frames that come before their turn. Those that don't fit wait in a spool file.
  std::uint64_t memory_bytes = 128 * MiB;
};

/// Writes packed files, whose bytes don't depend on the order in which the rows come. The set and the layout
/// must outlive the result.
std::unique_ptr<DataWriter> make_packed_writer(const SavedSet& set, const Layout& layout,
                                               const std::filesystem::path& folder,
                                               const PackedWriting& writing);

}  // namespace fst
