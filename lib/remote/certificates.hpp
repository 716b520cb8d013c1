// Whose certificates a request trusts.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "remote/curl.hpp"

namespace fst {

/// Either path may be empty, for libcurl's own.
struct Certificates {
  std::string bundle;
  std::string folder;
  const char* variable = "SSL_CERT_FILE";  ///< the one that would now take effect, for a remedy

  /// The curl command and Python's clients read these variables, and libcurl doesn't.
  static Certificates of_environment();
};

/// libcurl has OpenSSL parse the whole bundle for each connection, which for a usual one takes about a
/// twentieth of a second. This parses it once for all. Safe to share between threads.
class ParsedBundles {
 public:
  /// For `use_in`, and valid while this object lives. Null if libcurl must read the bundle itself, as it must
  /// if it doesn't use OpenSSL.
  void* find(const std::string& bundle);

  /// From now on `find` gives null.
  void give_up();

  /// For CURLOPT_SSL_CTX_FUNCTION.
  static CURLcode use_in(CURL* easy, void* context, void* parsed);

 private:
  std::mutex mutex_;
  bool has_given_up_ = false;
  std::map<std::string, std::shared_ptr<void>> stores_;
};

}  // namespace fst
