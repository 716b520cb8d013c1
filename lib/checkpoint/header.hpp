// One safetensors header, accepted and refused as the reference implementation does.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/catalog.hpp"

namespace fst {

constexpr std::uint64_t header_length_bytes = 8;
constexpr std::uint64_t header_limit_bytes = 100'000'000;
constexpr unsigned header_depth_limit = 127;

struct Header {
  SourceFile file;
  std::shared_ptr<const FrameTable> frames;   ///< if the file is packed
  std::vector<SourceTensor> tensors;          ///< by offset
  std::vector<MetadataEntry> metadata;        ///< as written: of a repeated name, the last counts
  std::optional<SaveMetadata> save_metadata;  ///< once parse_save_metadata() has run
  bool has_metadata = false;                  ///< perhaps an empty one
  Diagnostics diagnostics;
};

/// Parses `start`, the first bytes of a file of `file_bytes`, packed or not. They include all that precedes
/// the data if the file does. Throws Error (checkpoint).
Header parse_header(std::string start, std::uint64_t file_bytes, const std::string& path,
                    bool allow_trailing_bytes);

struct HeaderEntry {
  std::string_view name;
  DType dtype = DType::u8;
  std::span<const std::uint64_t> shape;
};

/// All that precedes the data of a file that holds these tensors in this order, padded to `alignment`.
std::string encode_header(std::span<const HeaderEntry> tensors, std::span<const MetadataEntry> metadata,
                          std::uint64_t alignment);

/// Reads the header and no more, so that a cold file stays cold.
Header read_header(const std::string& path, bool allow_trailing_bytes, const Source& source = local_source());

}  // namespace fst
