// The files behind the URLs of one checkpoint. It remembers every answer, so the checkpoint stays as it was
// when it was opened.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "io/file_tree.hpp"
#include "remote/download.hpp"

namespace fst {

class RemoteTree final : public FileTree, private Source {
 public:
  /// Of the options it uses download, timeout and verbose. Throws Error (usage) for a URL of an unknown kind.
  RemoteTree(std::span<const std::string> urls, const Options& options);

  /// The paths that stand for the URLs: with no secrets, and with the hub's revisions pinned.
  [[nodiscard]] std::vector<std::string> roots() const;

  [[nodiscard]] const Source& source() const override { return *this; }
  [[nodiscard]] bool is_remote() const override { return true; }
  [[nodiscard]] bool is_folder(const std::string& path) const override;
  [[nodiscard]] bool is_present(const std::string& path) const override;
  [[nodiscard]] bool is_missing(const std::string& path) const override;
  [[nodiscard]] std::optional<std::vector<std::string>> list(const std::string& folder) const override;
  [[nodiscard]] std::optional<std::uint64_t> size_of(const std::string& path) const override;
  void anticipate(std::span<const std::string> paths) const override;
  [[nodiscard]] std::optional<std::string> recorded_sha256(const std::string& path) const override;
  [[nodiscard]] std::vector<ReceivedSum> take_received_sums(const std::string& path) const override;

  /// With --download: from now on, what is read of the weights is kept. The other files are kept at once.
  /// `folder` is the one that the download's folder stands for.
  std::shared_ptr<Download> start_download(const std::string& folder, std::span<const SourceFile> weights,
                                           std::span<const std::string> others, Diagnostics& diagnostics);

  /// Whether a change to the file on its server would be noticed.
  [[nodiscard]] bool is_pinned(const std::string& path) const;

 private:
  [[nodiscard]] std::unique_ptr<FileHandle> open(const std::string& path) const override;
  [[nodiscard]] std::unique_ptr<FileHandle> reopen(const SourceFile& file) const override;
  [[nodiscard]] std::unique_ptr<Fetcher> make_fetcher(std::span<const SourceFile> files,
                                                      const FetchRequest& request) const override;

  [[nodiscard]] Store& store_of(const std::string& path) const;
  [[nodiscard]] const std::optional<Listing>& listing_of(const std::string& folder) const;
  /// What a listing says of the path: nothing if there is none to ask, and null if it lacks the name.
  [[nodiscard]] std::optional<const StoreEntry*> listed(const std::string& path) const;
  [[nodiscard]] RemoteFile& file_at(const std::string& path) const;
  [[nodiscard]] RemoteFile& pinned_file(const std::string& path) const;
  [[nodiscard]] std::optional<std::span<const SourceFile>> local_copies(
      std::span<const SourceFile> files) const;

  mutable Client client_;
  std::vector<std::unique_ptr<Store>> stores_;
  std::shared_ptr<Download> download_;

  mutable std::mutex listings_mutex_;  ///< held while a folder is listed, so that it is listed once
  mutable std::map<std::string, std::optional<Listing>> listings_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, RemoteFile> files_;
  mutable std::list<std::vector<SourceFile>> copies_;  ///< that local fetchers point to
};

}  // namespace fst
