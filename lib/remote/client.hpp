// Gets something from a server in spite of redirects, resets, stalls, rate limits and expired links.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>

#include "remote/http.hpp"
#include "sys/log.hpp"

namespace fst {

/// The dealings with one kind of server that every request needs.
class Service {
 public:
  virtual ~Service() = default;

  /// Adds credentials. It is called only for requests to the host that was first asked.
  virtual void authorize(HttpRequest& request) = 0;

  /// Learns from a refusal, such as a bucket's region. True if asking again may now succeed.
  virtual bool learn_from(const HttpReply& /*reply*/) { return false; }

  /// The server's own word for a refusal, such as NoSuchBucket. It may be empty.
  [[nodiscard]] virtual std::string code_of(const HttpReply& /*reply*/) const { return {}; }

  [[nodiscard]] virtual std::string remedy_for(const HttpReply& reply) const = 0;
};

/// Thrown for a reply that can't be used, though the next may be good.
struct BadReply : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Where a URL led the last time. The hub limits how often it may be asked that.
class KnownRedirect {
 public:
  [[nodiscard]] std::string get() const;
  void set(std::string url);
  /// Unless another thread has replaced it already.
  void forget(const std::string& url);

 private:
  mutable std::mutex mutex_;
  std::string url_;
};

/// One thing to get, which may take many requests.
class Errand : public BodySink {
 public:
  /// With any secrets. It is asked for each attempt.
  [[nodiscard]] virtual std::string url() const = 0;

  /// Those that say what is still lacking.
  [[nodiscard]] virtual std::vector<std::string> headers() const { return {}; }

  /// Sees each reply that redirects.
  virtual void pass(const HttpReply& /*reply*/) {}

  /// After a 2xx reply, which may have been cut short.
  virtual bool is_done(bool body_is_whole) = 0;

  /// The bytes that no later attempt needs to get again.
  [[nodiscard]] virtual std::uint64_t bytes_secured() const { return 0; }
};

/// An answer that asking again would not change.
struct Refusal {
  HttpReply reply;
  std::string message;  ///< with the path, the status and the remedy
};

struct Traffic {
  std::uint64_t bytes = 0;
  std::uint64_t requests = 0;
  std::uint64_t retries = 0;
};

/// Safe to share between threads.
class Client {
 public:
  Client(double timeout_seconds, Log log) : timeout_seconds_(timeout_seconds), log_(log) {}

  /// `path` names the thing in messages. Throws Error (system) once there has been no progress for too long.
  [[nodiscard]] std::optional<Refusal> run(Service& service, const std::string& path, Errand& errand,
                                           KnownRedirect* redirect = nullptr);

  /// So long a silence ends a request, which is then made again.
  [[nodiscard]] double stall_seconds() const;

  [[nodiscard]] Traffic traffic() const { return {bytes_, requests_, retries_}; }

  void close_idle_connections() { connections_.close_idle(); }

 private:
  class Attempts;

  double timeout_seconds_;
  Log log_;
  Connections connections_;
  std::atomic<bool> has_succeeded_ = false;
  std::atomic<std::uint64_t> bytes_ = 0;
  std::atomic<std::uint64_t> requests_ = 0;
  std::atomic<std::uint64_t> retries_ = 0;
};

/// A reply's whole body, such as a page of a listing.
class Document : public Errand {
 public:
  /// `read` sees the text, and may throw BadReply.
  Document(std::function<std::string()> url, std::function<void(const std::string&, const HttpReply&)> read)
      : url_(std::move(url)), read_(std::move(read)) {}

  [[nodiscard]] std::string url() const override { return url_(); }
  void begin_body(const HttpReply& reply) override;
  bool take(std::string_view bytes) override;
  bool is_done(bool body_is_whole) override;

 private:
  std::function<std::string()> url_;
  std::function<void(const std::string&, const HttpReply&)> read_;
  HttpReply reply_;
  std::string text_;
};

}  // namespace fst
