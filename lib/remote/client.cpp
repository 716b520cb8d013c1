#include "remote/client.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "remote/url.hpp"
#include "sys/cancel.hpp"
#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr unsigned most_redirects = 10;
constexpr std::size_t document_limit_bytes = 64 * MiB;

// A server that has never answered well is more likely the wrong one than one that is having a bad minute.
constexpr double seconds_to_reach_at_first = 1;
constexpr double seconds_to_succeed_at_first = 20;

/// So many replies in a row that make no sense, or so many refusals that were thought mended, are no
/// accident.
constexpr unsigned most_bad_replies = 6;

bool is_passing(long status) {
  return status == 408 || status == 425 || status == 429 || (status >= 500 && status != 501 && status != 505);
}

/// From Retry-After, or from the hub's `RateLimit: "api";r=0;t=55`.
double seconds_asked_for(const HttpReply& reply) {
  if (const auto seconds = parse_double(reply.header("retry-after"))) return *seconds;
  for (const std::string_view part : split(reply.header("ratelimit"), ';')) {
    if (reply.status == 429 && trim(part).starts_with("t="))
      return parse_double(trim(part).substr(2)).value_or(0);
  }
  return 0;
}

/// At random, so that the many requests that failed together don't come back together.
double back_off_seconds(unsigned failures) {
  thread_local std::minstd_rand random(std::random_device{}());
  return std::min(0.04 * std::pow(2, failures), 4.0) * std::uniform_real_distribution(0.5, 1.0)(random);
}

}  // namespace

std::string KnownRedirect::get() const {
  const std::lock_guard lock(mutex_);
  return url_;
}

void KnownRedirect::set(std::string url) {
  const std::lock_guard lock(mutex_);
  url_ = std::move(url);
}

void KnownRedirect::forget(const std::string& url) {
  const std::lock_guard lock(mutex_);
  if (url_ == url) url_.clear();
}

/// The requests of one errand.
class Client::Attempts final : BodySink {
 public:
  Attempts(Client& client, Service& service, const std::string& path, Errand& errand, KnownRedirect* redirect)
      : client_(client), service_(service), path_(path), errand_(errand), redirect_(redirect) {}

  std::optional<Refusal> run() {
    while (true) {
      const std::uint64_t secured = errand_.bytes_secured();
      try {
        HttpReply reply = follow();
        const bool is_whole = reply.fault == HttpReply::Fault::none;
        if (reply.is_success() && has_body_ && errand_.is_done(is_whole)) return std::nullopt;
        if (errand_.bytes_secured() > secured) {
          since_progress_ = {};
          failures_ = bad_replies_ = 0;
          if (is_whole) continue;  // a server may give less of a range than was asked
        }
        if (is_whole && reply.is_success()) throw BadReply("the reply ended early");
        if (!is_whole || is_passing(reply.status)) {
          wait_to_retry(reply);
        } else if (!may_be_mended(reply)) {
          std::string message =
              fmt::format("{}: {}. {}", printable(path_), describe(reply), remedy_for(reply));
          return Refusal{std::move(reply), std::move(message)};
        }
      } catch (const BadReply& bad) {
        if (++bad_replies_ >= most_bad_replies) {
          fail(Failure::system,
               "{}: {} keeps giving wrong replies: {}. Check the server, and any proxy before it.",
               printable(path_), host(), bad.what());
        }
        wait_to_retry({.fault = HttpReply::Fault::broken, .fault_text = bad.what()});
      }
    }
  }

 private:
  void begin_body(const HttpReply& reply) override {
    const std::string_view encoding = reply.header("content-encoding");
    if (!encoding.empty() && lower(encoding) != "identity" && lower(encoding) != "aws-chunked")
      throw BadReply(fmt::format("the body is encoded as {}, which was not asked for", quote(encoding)));
    errand_.begin_body(reply);
    has_body_ = true;
    client_.has_succeeded_ = true;
  }

  bool take(std::string_view bytes) override {
    client_.bytes_ += bytes.size();
    return errand_.take(bytes);
  }

  /// The reply at the end of any redirects.
  HttpReply follow() {
    const std::string first = errand_.url();
    const std::string own_origin = Url::parse(first).origin();
    url_ = redirect_ != nullptr ? redirect_->get() : "";
    used_old_redirect_ = !url_.empty();
    if (!used_old_redirect_) url_ = first;
    for (unsigned hops = 0; hops <= most_redirects; ++hops) {
      HttpRequest request{.url = url_, .headers = errand_.headers()};
      is_elsewhere_ = Url::parse(url_).origin() != own_origin;
      if (!is_elsewhere_) service_.authorize(request);
      has_body_ = false;
      ++client_.requests_;
      HttpReply reply = client_.connections_.get(request, *this, client_.stall_seconds());
      if (reply.location.empty()) {
        if (redirect_ != nullptr && hops > 0 && reply.is_success()) redirect_->set(url_);
        return reply;
      }
      errand_.pass(reply);
      const Url next = Url::parse(reply.location);
      if (next.scheme != "https" && (next.scheme != "http" || Url::parse(url_).scheme == "https")) {
        fail(Failure::system, "{}: {} redirects to {}, which is not secure. Check the server's settings.",
             printable(path_), host(), printable(next.origin()));
      }
      url_ = std::move(reply.location);
    }
    fail(Failure::system, "{}: {} redirects more than {} times in a row. Check the URL.", printable(path_),
         host(), most_redirects);
  }

  /// A signed URL that is refused has probably expired, and its giver has another.
  bool may_be_mended(const HttpReply& reply) {
    const bool may_have_expired = used_old_redirect_ || (is_elsewhere_ && reply.status == 403);
    if (!may_have_expired && (is_elsewhere_ || !service_.learn_from(reply))) return false;
    if (++bad_replies_ >= most_bad_replies) return false;
    if (redirect_ != nullptr) redirect_->forget(url_);
    ++client_.retries_;
    client_.log_.debug("{}: {}; asking anew", printable(path_), describe(reply));
    return true;
  }

  [[nodiscard]] double patience_seconds(const HttpReply& reply) const {
    if (reply.fault == HttpReply::Fault::hopeless) return 0;
    if (client_.has_succeeded_ || reply.status == 429) return client_.timeout_seconds_;
    const bool is_unreachable = reply.fault == HttpReply::Fault::unreachable;
    return std::min(client_.timeout_seconds_,
                    is_unreachable ? seconds_to_reach_at_first : seconds_to_succeed_at_first);
  }

  void wait_to_retry(const HttpReply& reply) {
    const double left = patience_seconds(reply) - since_progress_.seconds();
    const double asked = seconds_asked_for(reply);
    if (left <= 0 || asked > left) give_up(reply, asked);
    const double pause = std::max(asked, std::min(back_off_seconds(failures_++), left));
    // Another host may be well.
    if (redirect_ != nullptr && failures_ % 4 == 0) redirect_->forget(url_);
    ++client_.retries_;
    client_.log_.debug("{}: {}; trying again in {:.2f} s", printable(path_), describe(reply), pause);
    sleep_unless_cancelled(pause);
  }

  [[noreturn]] void give_up(const HttpReply& reply, double seconds_asked) const {
    if (reply.fault == HttpReply::Fault::hopeless)
      fail(Failure::system, "{}: {}. {}", printable(path_), describe(reply), reply.fault_remedy);
    const bool is_impatient = patience_seconds(reply) < client_.timeout_seconds_;
    fail(Failure::system, "{}: {}{}. Gave up after {} in {:.1f} s. {}", printable(path_), describe(reply),
         seconds_asked > 0 ? fmt::format(", and asks for a pause of {:g} s", seconds_asked) : "",
         format_count(failures_ + 1, "attempt"), since_progress_.seconds(),
         is_impatient ? "Check the address, the network and any proxy, and that the server is running."
                      : "Check the server and the network, or raise --timeout.");
  }

  [[nodiscard]] std::string host() const { return printable(Url::parse(url_).host); }

  [[nodiscard]] std::string describe(const HttpReply& reply) const {
    if (reply.fault != HttpReply::Fault::none)
      return fmt::format("the request to {} failed: {}", host(), reply.fault_text);
    const std::string code = service_.code_of(reply);
    return fmt::format("{} answered HTTP {}{}", host(), reply.status,
                       code.empty() ? "" : fmt::format(" ({})", printable(code.substr(0, 60))));
  }

  [[nodiscard]] std::string remedy_for(const HttpReply& reply) const {
    return is_elsewhere_
               ? "The request was redirected there, without credentials. Check that host, and the clock."
               : service_.remedy_for(reply);
  }

  Client& client_;
  Service& service_;
  const std::string& path_;
  Errand& errand_;
  KnownRedirect* redirect_;

  // Of the latest request.
  std::string url_;
  bool used_old_redirect_ = false;
  bool is_elsewhere_ = false;
  bool has_body_ = false;

  // Since the last progress.
  Stopwatch since_progress_;
  unsigned failures_ = 0;
  unsigned bad_replies_ = 0;
};

std::optional<Refusal> Client::run(Service& service, const std::string& path, Errand& errand,
                                   KnownRedirect* redirect) {
  return Attempts(*this, service, path, errand, redirect).run();
}

double Client::stall_seconds() const { return std::max(timeout_seconds_ / 8, 1.0); }

void Document::begin_body(const HttpReply& reply) {
  reply_ = reply;
  text_.clear();
}

bool Document::take(std::string_view bytes) {
  if (text_.append(bytes).size() > document_limit_bytes)
    throw BadReply("a listing's page is over " + format_bytes(document_limit_bytes));
  return true;
}

bool Document::is_done(bool body_is_whole) {
  if (body_is_whole) read_(text_, reply_);
  return body_is_whole;
}

}  // namespace fst
