#include "remote/http.hpp"

#include <array>
#include <exception>
#include <filesystem>
#include <new>

#include "remote/curl.hpp"
#include "sys/cancel.hpp"
#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// Few system calls, and the copy out of it still comes from the core's cache.
constexpr long receive_buffer_bytes = 256 * KiB;
constexpr std::size_t error_body_limit = 16 * KiB;
constexpr std::size_t most_reply_headers = 1000;

bool is_about_certificates(CURLcode code) {
  return code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
}

HttpReply::Fault fault_of(CURLcode code) {
  if (is_about_certificates(code)) return HttpReply::Fault::hopeless;
  switch (code) {
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR: return HttpReply::Fault::unreachable;
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
    case CURLE_NOT_BUILT_IN:
    case CURLE_BAD_FUNCTION_ARGUMENT: return HttpReply::Fault::hopeless;
    default: return HttpReply::Fault::broken;
  }
}

/// What libcurl's callbacks work on. No exception may pass through libcurl.
struct Reception {
  BodySink& sink;
  HttpReply reply;
  Stopwatch since_data;
  bool has_begun = false;
  bool hung_up = false;
  std::exception_ptr error;

  bool take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {  // a proxy's reply or an interim one may have come first
      reply.headers.clear();
      reply.status = static_cast<long>(parse_unsigned(line.substr(line.find(' ') + 1, 3)).value_or(0));
    } else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      reply.headers[lower(line.substr(0, colon))] = trim(line.substr(colon + 1));
    }
    return reply.headers.size() < most_reply_headers;
  }

  void begin_once() {
    if (!std::exchange(has_begun, true)) sink.begin_body(reply);
  }

  bool take_body(std::string_view bytes) {
    if (reply.is_success()) {
      begin_once();
      hung_up = !sink.take(bytes);
    } else {
      hung_up = reply.error_body.append(bytes).size() > error_body_limit;
    }
    return !hung_up;
  }

  template <bool (Reception::*Take)(std::string_view)>
  static std::size_t callback(const char* data, std::size_t /*one*/, std::size_t bytes, void* context) {
    auto& reception = *static_cast<Reception*>(context);
    try {
      reception.since_data = {};
      return (reception.*Take)({data, bytes}) ? bytes : 0;
    } catch (...) {
      reception.error = std::current_exception();
      return 0;
    }
  }
};

/// Whom a request trusts. Either path may be empty, for libcurl's own.
struct Certificates {
  std::string bundle;
  std::string folder;
  const char* variable = "SSL_CERT_FILE";  ///< the one that would now take effect, for a remedy
};

/// The curl command and Python's clients read these variables, and libcurl doesn't.
Certificates certificates_for(const HttpRequest& request) {
  Certificates certificates{.folder = environment("SSL_CERT_DIR").value_or("")};
  if (!request.ca_bundle.empty()) return {request.ca_bundle, certificates.folder, "AWS_CA_BUNDLE"};
  for (const char* name : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    const std::optional<std::string> path = environment(name);
    if (!path) continue;
    std::error_code ignored;
    (std::filesystem::is_directory(*path, ignored) ? certificates.folder : certificates.bundle) = *path;
    certificates.variable = name;
    break;
  }
  return certificates;
}

}  // namespace

std::string_view HttpReply::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : found->second;
}

/// The multi handle holds the sockets, and lets a transfer be watched and stopped.
class Connections::Connection {
 public:
  Connection() {
    if (!multi_ || !easy_) throw std::bad_alloc();
  }

  HttpReply get(const HttpRequest& request, BodySink& sink, double stall_seconds) {
    const Certificates certificates = certificates_for(request);
    Reception reception{sink};
    configure(request, reception);
    trust(certificates);
    const std::optional<CURLcode> result = transfer(reception, stall_seconds);
    if (reception.error) std::rethrow_exception(reception.error);
    HttpReply& reply = reception.reply;
    if (!result) {
      reply.fault = reply.status == 0 && info<long>(CURLINFO_REQUEST_SIZE) == 0
                        ? HttpReply::Fault::unreachable
                        : HttpReply::Fault::broken;
      reply.fault_text = fmt::format("nothing came for {:.3g} s", stall_seconds);
    } else if (*result != CURLE_OK && !reception.hung_up) {
      reply.fault = fault_of(*result);
      // The long text may quote a proxy's URL, with its password.
      const std::string_view text = error_text_.data();
      const bool is_safe = !text.empty() && text.find('@') == std::string_view::npos;
      reply.fault_text = printable(is_safe ? text : curl().easy_strerror(*result));
      reply.fault_remedy = "Check the URL.";
      if (is_about_certificates(*result))
        reply.fault_remedy +=
            fmt::format(" For a private certificate, set {} to its issuer's.", certificates.variable);
    } else if (reply.is_success()) {
      reception.begin_once();
    } else if (const char* location = info<const char*>(CURLINFO_REDIRECT_URL)) {
      reply.location = location;
    }
    return std::move(reply);
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    curl().easy_setopt(easy_.get(), option, value);
  }

  template <class Value>
  [[nodiscard]] Value info(CURLINFO which) const {
    Value value{};
    curl().easy_getinfo(easy_.get(), which, &value);
    return value;
  }

  void configure(const HttpRequest& request, Reception& reception) {
    curl().easy_reset(easy_.get());
    headers_.reset();
    for (const std::string& header : request.headers) {
      curl_slist* first = curl().slist_append(headers_.get(), header.c_str());
      if (first == nullptr) throw std::bad_alloc();
      if (!headers_) headers_.reset(first);
    }
    error_text_[0] = '\0';
    set(CURLOPT_ERRORBUFFER, error_text_.data());
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_USERAGENT, "fst/" FST_VERSION);
    // As one of our own headers it would be signed, and Google's storage and some proxies rewrite it.
    set(CURLOPT_ACCEPT_ENCODING, "identity");
    set(CURLOPT_HTTP_CONTENT_DECODING, 0L);
    set(CURLOPT_PATH_AS_IS, 1L);  // "." and ".." are ordinary parts of a key
    set(CURLOPT_NOSIGNAL, 1L);
    // A connection carries one request at a time, so HTTP/2 would only add framing.
    set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    set(CURLOPT_BUFFERSIZE, receive_buffer_bytes);
    set(CURLOPT_QUICK_EXIT, 1L);  // or a cancelled request would wait for its name server
    set(CURLOPT_HEADERFUNCTION, &Reception::callback<&Reception::take_header>);
    set(CURLOPT_HEADERDATA, &reception);
    set(CURLOPT_WRITEFUNCTION, &Reception::callback<&Reception::take_body>);
    set(CURLOPT_WRITEDATA, &reception);
    if (!request.user.empty()) {
      set(CURLOPT_USERNAME, request.user.c_str());
      set(CURLOPT_PASSWORD, request.password.c_str());
    }
    if (request.signing.empty()) return;
    // Earlier versions leave x-amz headers unsigned, and those before 7.75 would send the secret as a
    // password.
    if (curl().version->version_num < CURL_VERSION_BITS(7, 86, 0)) {
      fail(Failure::unavailable,
           "signing a request to S3 needs libcurl 7.86, and this machine has {}. Install a newer one, or "
           "give a presigned https:// URL.",
           curl().version->version);
    }
    set(CURLOPT_AWS_SIGV4, request.signing.c_str());
  }

  void trust(const Certificates& certificates) {
    if (!certificates.folder.empty()) set(CURLOPT_CAPATH, certificates.folder.c_str());
    if (!certificates.bundle.empty()) set(CURLOPT_CAINFO, certificates.bundle.c_str());
  }

  /// Nothing after a stall.
  std::optional<CURLcode> transfer(const Reception& reception, double stall_seconds) {
    const auto require = [](CURLMcode code) {
      if (code != CURLM_OK) {
        fail(Failure::system, "libcurl failed with code {}. Check `ulimit -n` and the memory limit.",
             static_cast<int>(code));
      }
    };
    require(curl().multi_add_handle(multi_.get(), easy_.get()));
    const auto remove = [&](CURL* easy) { curl().multi_remove_handle(multi_.get(), easy); };
    const std::unique_ptr<CURL, decltype(remove)> added(easy_.get(), remove);
    while (true) {
      int count = 0;
      require(curl().multi_perform(multi_.get(), &count));
      if (const CURLMsg* done = curl().multi_info_read(multi_.get(), &count)) return done->data.result;
      if (reception.since_data.seconds() > stall_seconds) return std::nullopt;
      check_cancelled();
      require(curl().multi_poll(multi_.get(), nullptr, 0, cancel_interval.count(), nullptr));
    }
  }

  std::array<char, CURL_ERROR_SIZE> error_text_{};
  std::unique_ptr<curl_slist, decltype(curl_slist_free_all)*> headers_{nullptr, curl().slist_free_all};
  std::unique_ptr<CURLM, decltype(curl_multi_cleanup)*> multi_{curl().multi_init(), curl().multi_cleanup};
  std::unique_ptr<CURL, decltype(curl_easy_cleanup)*> easy_{curl().easy_init(), curl().easy_cleanup};
};

Connections::Connections() { curl(); }

Connections::~Connections() { abandon_if_forked(); }

/// A forked child shares its parent's sockets. Using them, or even closing them in good order, would mix the
/// two processes' replies.
void Connections::abandon_if_forked() {
  if (std::exchange(owner_, getpid()) == getpid()) return;
  for (std::unique_ptr<Connection>& connection : idle_) std::ignore = connection.release();
  idle_.clear();
}

HttpReply Connections::get(const HttpRequest& request, BodySink& sink, double stall_seconds) {
  std::unique_ptr<Connection> connection;
  std::unique_lock lock(mutex_);
  abandon_if_forked();
  if (!idle_.empty()) {
    connection = std::move(idle_.back());
    idle_.pop_back();
  }
  lock.unlock();
  if (!connection) connection = std::make_unique<Connection>();
  HttpReply reply = connection->get(request, sink, stall_seconds);
  lock.lock();
  idle_.push_back(std::move(connection));
  return reply;
}

void Connections::close_idle() {
  const std::lock_guard lock(mutex_);
  abandon_if_forked();
  idle_.clear();
}

}  // namespace fst
