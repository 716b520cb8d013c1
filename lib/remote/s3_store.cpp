// s3://, on AWS or on any store that speaks its protocol.
#include <pugixml.hpp>
#include <set>

#include "remote/aws_settings.hpp"
#include "remote/store.hpp"
#include "sys/fail.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::string_view sha256_of_nothing =
    "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

/// An error's other members repeat the request, and with it its secrets.
std::string error_member(const HttpReply& reply, const char* name) {
  pugi::xml_document error;
  error.load_buffer(reply.error_body.data(), reply.error_body.size());
  return error.child("Error").child_value(name);
}

/// It can then be a part of a host's name.
bool is_host_label(std::string_view text) {
  return !text.empty() &&
         text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
}

class S3Store final : public Store {
 public:
  explicit S3Store(const Url& url) : bucket_(url.host), key_(without_trailing_slashes(url.path)) {
    const AwsSettings settings;
    endpoint_ = settings.endpoint();
    region_ = settings.region();
    ca_bundle_ = settings.ca_bundle();
    credentials_ = settings.credentials();
    const std::string style = settings.addressing_style();
    has_own_host_ = is_host_label(bucket_) && (style == "virtual" || (style != "path" && !endpoint_));
  }

  [[nodiscard]] std::string root() const override { return top() + key_; }
  [[nodiscard]] std::string top() const override { return "s3://" + bucket_; }

  [[nodiscard]] std::string url_of(const std::string& path) const override {
    return bucket_url() + percent_encoded(path.substr(top().size()), "/");
  }

  std::optional<Listing> list(Client& client, const std::string& folder) override {
    const std::string prefix = (folder + '/').substr(top().size() + 1);
    Listing listing;
    std::set<std::string> seen;
    for (std::optional<std::string> token = ""; token;) {
      // libcurl signs the query as it is, and S3 wants it sorted.
      const std::string query =
          fmt::format("/?{}delimiter=%2F&list-type=2&prefix={}",
                      token->empty() ? "" : "continuation-token=" + percent_encoded(*token) + "&",
                      percent_encoded(prefix));
      if (!seen.insert(*token).second)
        fail(Failure::system, "{}: the pages of its listing go in a circle. Check the server.",
             printable(folder));
      Document page(
          [&] { return bucket_url() + query; },
          [&](const std::string& text, const HttpReply&) { token = read_page(text, prefix, listing); });
      if (const auto refusal = client.run(*this, folder, page)) {
        // A policy may let files be read and not listed.
        if (code_of(refusal->reply) == "AccessDenied" && seen.size() == 1) return std::nullopt;
        throw Error(Failure::checkpoint, refusal->message);
      }
      limit_listing(listing.size() + seen.size(), folder);
    }
    return listing;
  }

  void authorize(HttpRequest& request) override {
    using namespace std::chrono_literals;
    const std::lock_guard lock(mutex_);
    request.ca_bundle = ca_bundle_;
    if (credentials_ && credentials_->expiry &&
        *credentials_->expiry - 1min < std::chrono::system_clock::now())
      renew_credentials();
    if (!credentials_) return;
    request.user = credentials_->key_id;
    request.password = credentials_->secret;
    request.signing = fmt::format("aws:amz:{}:s3", region_);
    request.headers.push_back(fmt::format("x-amz-content-sha256: {}", sha256_of_nothing));
    if (!credentials_->session_token.empty())
      request.headers.push_back("x-amz-security-token: " + credentials_->session_token);
  }

  bool learn_from(const HttpReply& reply) override {
    const std::lock_guard lock(mutex_);
    const std::string code = code_of(reply);
    if (code == "RequestTimeout") return true;
    if (code == "ExpiredToken" || code == "TokenRefreshRequired") {
      renew_credentials();
      return true;
    }
    if (reply.status != 301 && reply.status != 400) return false;
    std::string region(reply.header("x-amz-bucket-region"));
    if (region.empty()) region = error_member(reply, "Region");
    if (!is_host_label(region)) return false;
    region_ = region;
    return true;
  }

  [[nodiscard]] std::string code_of(const HttpReply& reply) const override {
    return error_member(reply, "Code");
  }

  [[nodiscard]] std::string remedy_for(const HttpReply& reply) const override {
    const std::lock_guard lock(mutex_);
    const std::string code = code_of(reply);
    if (code == "NoSuchBucket")
      return "Check the bucket's name. For a store other than AWS, set AWS_ENDPOINT_URL.";
    if (code == "RequestTimeTooSkewed") return "Set this machine's clock.";
    if (code == "InvalidObjectState") return "The object is archived: restore it first.";
    if (reply.status == 404) return "Check the path.";
    if (reply.status != 400 && reply.status != 401 && reply.status != 403)
      return "Check AWS_REGION and AWS_ENDPOINT_URL.";
    if (!credentials_) {
      return "No credentials were found, so the request was anonymous. Set AWS_ACCESS_KEY_ID and "
             "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. On a machine with a role, `aws configure "
             "export-credentials --format env` prints them.";
    }
    return fmt::format(
        "The credentials came from {}: check that they are right and current, and may read this.",
        credentials_->origin);
  }

 private:
  [[nodiscard]] std::string bucket_url() const {
    const std::lock_guard lock(mutex_);
    std::string url = endpoint_.value_or(
        fmt::format("https://s3.{}.amazonaws.com{}", region_, region_.starts_with("cn-") ? ".cn" : ""));
    return has_own_host_ ? url.insert(url.find("://") + 3, bucket_ + '.')
                         : url + '/' + percent_encoded(bucket_);
  }

  /// The files may have been rewritten too. Every thread meets the expiry at once, and one renewal serves
  /// all.
  void renew_credentials() {
    if (since_renewal_ && since_renewal_->seconds() < 5) return;
    credentials_ = AwsSettings().credentials();
    since_renewal_.emplace();
  }

  /// Gives the token of the next page, if there is one.
  static std::optional<std::string> read_page(const std::string& text, const std::string& prefix,
                                              Listing& listing) {
    pugi::xml_document document;
    const bool is_xml = document.load_buffer(text.data(), text.size());
    const pugi::xml_node page = document.child("ListBucketResult");
    if (!is_xml || page.empty()) throw BadReply("its reply is no listing, so it may not be an S3 endpoint");
    const auto add = [&](const std::string& key, StoreEntry entry) {
      if (!key.starts_with(prefix)) throw BadReply("its listing is of another folder");
      listing.emplace(without_trailing_slashes(key.substr(prefix.size())), std::move(entry));
    };
    for (const pugi::xml_node object : page.children("Contents")) {
      const std::optional<std::uint64_t> size = parse_unsigned(object.child_value("Size"));
      if (!size) throw BadReply("its listing lacks a file's size");
      const std::string key = object.child_value("Key");
      add(key, {key.ends_with('/'), *size, bare_etag(object.child_value("ETag"))});
    }
    for (const pugi::xml_node folder : page.children("CommonPrefixes"))
      add(folder.child_value("Prefix"), {.is_folder = true});
    if (!page.child("IsTruncated").text().as_bool()) return std::nullopt;
    std::string token = page.child_value("NextContinuationToken");
    if (token.empty()) throw BadReply("its listing is cut short, and names no next page");
    return token;
  }

  std::string bucket_;
  std::string key_;  ///< empty, or from a slash on
  std::optional<std::string> endpoint_;
  std::string ca_bundle_;
  bool has_own_host_ = false;

  mutable std::mutex mutex_;
  std::string region_;
  std::optional<AwsCredentials> credentials_;
  std::optional<Stopwatch> since_renewal_;
};

}  // namespace

std::unique_ptr<Store> make_s3_store(const Url& url) {
  // A key and a secret in the URL would be taken for a bucket and a path, so neither is shown.
  if (url.host.empty() || !url.user.empty() || url.host.find(':') != std::string::npos) {
    fail(Failure::usage,
         "an s3:// URL is written s3://BUCKET/PREFIX. Put an endpoint into AWS_ENDPOINT_URL, and keys into "
         "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.");
  }
  return std::make_unique<S3Store>(url);
}

}  // namespace fst
