// http:// and https://
#include "remote/store.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

class WebStore final : public Store {
 public:
  explicit WebStore(Url url) : url_(std::move(url)) { url_.path = without_trailing_slashes(url_.path); }

  [[nodiscard]] std::string root() const override { return url_.without_secrets(); }
  [[nodiscard]] std::string top() const override { return url_.scheme + "://" + url_.host; }

  /// What the user typed is a URL already, and a signature may depend on its spelling. Names that follow it
  /// are plain text. They get its query too, since one signature can stand for a whole folder.
  [[nodiscard]] std::string url_of(const std::string& path) const override {
    std::string typed = root();
    if (!(path + '/').starts_with(typed + '/')) typed.resize(typed.rfind('/'));
    constexpr std::string_view legal = "/:%@!$&'()*+,;=[]";
    return percent_encoded(typed, legal) + percent_encoded(path.substr(typed.size()), "/") +
           (url_.query.empty() ? "" : "?" + url_.query);
  }

  std::optional<Listing> list(Client& /*client*/, const std::string& /*folder*/) override {
    return std::nullopt;
  }

  void authorize(HttpRequest& request) override {
    const std::size_t colon = url_.user.find(':');
    request.user = percent_decoded(url_.user.substr(0, colon));
    if (colon != std::string::npos) request.password = percent_decoded(url_.user.substr(colon + 1));
  }

  [[nodiscard]] std::string remedy_for(const HttpReply& reply) const override {
    if (reply.status != 400 && reply.status != 401 && reply.status != 403) return "Check the URL.";
    if (!url_.query.empty()) return "If the URL is signed, it may have expired: get a new one.";
    return "Check the URL, and any user:password@ in it. Only hf:// and s3:// use stored credentials.";
  }

 private:
  Url url_;
};

}  // namespace

std::unique_ptr<Store> make_web_store(const Url& url) {
  // A password with a slash in it would pass for a host and a path, so neither is shown.
  const std::size_t colon = url.host.rfind(':');
  const bool has_bad_port =
      colon != std::string::npos && !url.host.ends_with(']') && !parse_unsigned(url.host.substr(colon + 1));
  if (url.host.empty() || has_bad_port) {
    fail(Failure::usage,
         "an {}:// URL has no host, or a port that is no number. Write it as {}://HOST[:PORT]/PATH, and "
         "percent-encode any password.",
         url.scheme, url.scheme);
  }
  return std::make_unique<WebStore>(url);
}

}  // namespace fst
