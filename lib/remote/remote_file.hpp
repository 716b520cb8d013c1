// One version of one file on a server. Every reply is checked to be the range that was asked of that version.
#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/file_tree.hpp"
#include "remote/store.hpp"

namespace fst {

/// Safe to share between threads.
class RemoteFile {
 public:
  /// A file that no listing describes is pinned by its first reply.
  RemoteFile(Client& client, Store& store, std::string path, std::optional<StoreEntry> listed);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string lasting_name() const { return store_.lasting_name(path_); }
  [[nodiscard]] std::string host() const { return Url::parse(store_.url_of(path_)).host; }

  /// Asks the server, unless the size and the version are known. Null if the file is there.
  const Refusal* pin();

  /// Pins it, and keeps its first bytes for later reads. Those likely hold all of a header or a config.
  const Refusal* fetch_start();

  /// These need a pinned file.
  [[nodiscard]] std::uint64_t size() const { return pinned_.size; }
  [[nodiscard]] const std::string& version() const { return pinned_.version; }  ///< may be empty
  [[nodiscard]] const std::string& sha256() const { return pinned_.sha256; }    ///< may be empty
  /// The same in every process that reads this version from this server.
  [[nodiscard]] std::string identity() const;

  /// Fills all of `into`, or throws Error (system).
  void read(std::uint64_t offset, std::span<std::byte> into);

  void add_received_sum(ReceivedSum sum);
  std::vector<ReceivedSum> take_received_sums();

 private:
  class FileErrand;
  class StartErrand;
  class RangeErrand;

  const Refusal* fetch_start_locked();
  [[nodiscard]] std::uint64_t start_bytes_wanted() const;
  [[noreturn]] void fail_changed() const;

  Client& client_;
  Store& store_;
  std::string path_;
  KnownRedirect redirect_;

  std::mutex mutex_;
  bool is_pinned_;
  StoreEntry pinned_;  ///< never changes once is_pinned_ is set
  bool version_is_date_ = false;
  bool sends_if_match_ = false;
  std::optional<Refusal> refusal_;
  std::optional<std::string> start_;
  std::vector<ReceivedSum> sums_;
};

}  // namespace fst
