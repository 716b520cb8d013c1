// The names of a checkpoint's files. Whatever looks for files asks a FileTree, and so has one set of rules
// for a local folder and for a URL.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/source.hpp"
#include "sys/json.hpp"

namespace fst {

/// The CRC, without its constant part, of a range as a load received it.
struct ReceivedSum {
  Range range;
  std::uint32_t linear = 0;
};

/// Safe to share between threads. Any method throws Error if a server can't be made to answer.
class FileTree {
 public:
  virtual ~FileTree() = default;

  /// Reads this tree's files, for as long as the tree lives.
  [[nodiscard]] virtual const Source& source() const = 0;

  [[nodiscard]] virtual bool is_remote() const = 0;

  [[nodiscard]] virtual bool is_folder(const std::string& path) const = 0;

  /// Whether anything has this name, be it a dangling link.
  [[nodiscard]] virtual bool is_present(const std::string& path) const = 0;

  /// Whether the path leads to nothing, as opposed to something that may not be read.
  [[nodiscard]] virtual bool is_missing(const std::string& path) const = 0;

  /// Nothing unless it is a file.
  [[nodiscard]] virtual std::optional<std::uint64_t> size_of(const std::string& path) const = 0;

  /// The names in a folder, sorted, less the hidden ones. Nothing if its server lists no folders.
  [[nodiscard]] virtual std::optional<std::vector<std::string>> list(const std::string& folder) const = 0;

  /// Says that the starts of these files will be read, if they exist. Distant ones are then fetched together.
  virtual void anticipate(std::span<const std::string> /*paths*/) const {}

  /// The SHA-256, in hex, that the Hugging Face hub gave for a file.
  [[nodiscard]] virtual std::optional<std::string> recorded_sha256(const std::string& path) const = 0;

  /// Gives and forgets the sums that FetchRequest::keeps_sums asked for. A second read of a local file finds
  /// the same bytes, so it has none.
  [[nodiscard]] virtual std::vector<ReceivedSum> take_received_sums(const std::string& /*path*/) const {
    return {};
  }

  /// As read_text_file and read_json_file do. They throw Error (checkpoint).
  [[nodiscard]] std::string read_text(const std::string& path, std::uint64_t limit_bytes) const;
  [[nodiscard]] Json read_json(const std::string& path, std::uint64_t limit_bytes) const;
};

}  // namespace fst
