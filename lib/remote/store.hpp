// The three kinds of URL.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "remote/client.hpp"
#include "remote/url.hpp"

namespace fst {

/// What a listing says of one name.
struct StoreEntry {
  bool is_folder = false;
  std::uint64_t size = 0;
  std::string version;  ///< an ETag without its quotes, or the hub's hash; it may be empty
  std::string sha256;   ///< likewise
};

using Listing = std::map<std::string, StoreEntry>;

/// A folder with more names than this holds a data set, and listing it would take minutes.
constexpr std::size_t most_names_in_listing = 100'000;

/// What lies behind one URL that the user gave. Paths are URLs without secrets, at or near root().
class Store : public Service {
 public:
  /// The URL as it was given, with a revision pinned, and without secrets or a slash at its end.
  [[nodiscard]] virtual std::string root() const = 0;

  /// The topmost folder.
  [[nodiscard]] virtual std::string top() const = 0;

  /// The path without any revision, as a name for what stays the same model when its files change.
  [[nodiscard]] virtual std::string lasting_name(const std::string& path) const { return path; }

  /// To request a file from. It may hold secrets.
  [[nodiscard]] virtual std::string url_of(const std::string& path) const = 0;

  /// Empty if there is no such folder, and nothing if the server doesn't say.
  virtual std::optional<Listing> list(Client& client, const std::string& folder) = 0;

  /// Whether a file's URL names its contents for ever. Otherwise they are pinned by their ETag.
  [[nodiscard]] virtual bool is_immutable() const { return false; }

  /// Whether a reply, or a redirect on the way to it, says that it is for other contents than `version`.
  [[nodiscard]] virtual bool contradicts(const HttpReply& /*reply*/, const std::string& /*version*/) const {
    return false;
  }
};

std::unique_ptr<Store> make_s3_store(const Url& url);
std::unique_ptr<Store> make_web_store(const Url& url);

/// Asks the hub which commit the revision is.
std::unique_ptr<Store> make_hub_store(const Url& url, Client& client);

/// Throws Error (usage) if a folder's listing has grown too long.
void limit_listing(std::size_t names, const std::string& folder);

/// An ETag without its quotes, and without the mark of a weak one.
std::string bare_etag(std::string_view etag);

}  // namespace fst
