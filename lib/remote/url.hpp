#pragma once

#include <string>
#include <string_view>

namespace fst {

/// Whether the path starts with a scheme and "://", be it one that fst knows or not.
bool is_url(std::string_view path);

/// Throws Error (usage) if an option that names a local path is given a URL, which would pass for a relative
/// one.
void require_local(std::string_view option, std::string_view path);

/// A URL taken apart. `user` and `query` may be secrets.
struct Url {
  std::string scheme;  ///< in lower case
  std::string user;    ///< with any password
  std::string host;    ///< with any port
  std::string path;    ///< empty, or from a slash on
  std::string query;

  /// A key or a model's name may hold any character, so only http and https have a query.
  static Url parse(std::string_view text);

  [[nodiscard]] bool is_web() const { return scheme == "http" || scheme == "https"; }

  /// The scheme, host and port, spelled in one way.
  [[nodiscard]] std::string origin() const;

  [[nodiscard]] std::string without_secrets() const { return scheme + "://" + host + path; }
};

/// Escapes all but letters, digits, "-._~" and the characters in `kept`.
std::string percent_encoded(std::string_view text, std::string_view kept = "");
std::string percent_decoded(std::string_view text);

std::string without_trailing_slashes(std::string text);

}  // namespace fst
