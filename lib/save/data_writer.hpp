// Putting the bytes of a saved set into its files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "save/saved_set.hpp"
#include "sys/file.hpp"
#include "sys/machine.hpp"
#include "sys/numbers.hpp"

namespace fst {

/// Files are counted as in SavedSet::saved_files().
class DataWriter {
 public:
  virtual ~DataWriter() = default;

  /// `rows` lie side by side, and belong at `target` in the file's data. Several threads call this, in any
  /// order. Each byte comes at most once, and the rest are zero.
  virtual void write(std::uint32_t file, const Extent& target, const std::byte* rows) = 0;

  /// Makes a file complete and durable, and gives its size. `data_crc` is the linear part of the CRC that its
  /// data should have.
  virtual std::uint64_t finish(std::uint32_t file, std::string_view header, std::uint32_t data_crc) = 0;
};

/// The files of a set, of which only the most recently opened keep a descriptor. Threads may share this.
class OpenFiles {
 public:
  OpenFiles(const SavedSet& set, std::filesystem::path folder) : set_(set), folder_(std::move(folder)) {}

  /// For writing. Creates the file if it is missing.
  std::shared_ptr<const File> open(std::uint32_t file);

 private:
  using Opened = std::pair<std::uint32_t, std::shared_ptr<const File>>;

  const SavedSet& set_;
  std::filesystem::path folder_;
  std::size_t most_ = within_descriptors(16, 4);
  std::mutex mutex_;
  std::deque<Opened> opened_;
};

/// Writes safetensors files. The set must outlive the result.
std::unique_ptr<DataWriter> make_plain_writer(const SavedSet& set, const std::filesystem::path& folder);

}  // namespace fst
