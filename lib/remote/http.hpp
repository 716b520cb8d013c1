// One GET and its reply, with no retry and no redirect.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace fst {

/// Any member may hold a secret.
struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;
  std::string user;  ///< with `password`: for basic authentication or, with `signing`, an access key
  std::string password;
  std::string signing;    ///< libcurl's "aws:amz:REGION:s3"
  std::string ca_bundle;  ///< empty for the machine's own
};

struct HttpReply {
  enum class Fault : std::uint8_t {
    none,
    broken,       ///< a reset, a stall or a short body
    unreachable,  ///< no such host, or nothing listens there
    hopeless,     ///< such as a malformed URL, or a certificate that doesn't hold
  };

  Fault fault = Fault::none;
  std::string fault_text;    ///< printable
  std::string fault_remedy;  ///< for a hopeless one
  long status = 0;
  std::map<std::string, std::string, std::less<>> headers;  ///< by name in lower case
  std::string location;                                     ///< of a redirect, as an absolute URL
  std::string error_body;                                   ///< its start, unless the status is 2xx

  [[nodiscard]] bool is_success() const { return status / 100 == 2; }
  [[nodiscard]] std::string_view header(std::string_view name) const;  ///< empty if there is none
};

/// Takes the body of a 2xx reply. What its methods throw comes out of the request.
class BodySink {
 public:
  virtual ~BodySink() = default;

  virtual void begin_body(const HttpReply& reply) = 0;

  /// False hangs up, which is no fault.
  virtual bool take(std::string_view bytes) = 0;
};

/// Keeps connections open between requests. Safe to share between threads.
class Connections {
 public:
  Connections();
  Connections(const Connections&) = delete;
  Connections& operator=(const Connections&) = delete;
  ~Connections();

  /// Gives up after `stall_seconds` without a byte. Heeds check_cancelled.
  HttpReply get(const HttpRequest& request, BodySink& sink, double stall_seconds);

  void close_idle();

 private:
  class Connection;

  void abandon_if_forked();

  std::mutex mutex_;
  pid_t owner_ = getpid();
  std::vector<std::unique_ptr<Connection>> idle_;
};

}  // namespace fst
