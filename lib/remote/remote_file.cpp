#include "remote/remote_file.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "sys/assert.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// From a server that ignores ranges, a file up to this size is taken whole.
constexpr std::uint64_t largest_file_without_ranges = 16 * MiB;

struct ContentRange {
  Range range;
  std::uint64_t total = 0;
};

/// Nothing if the body is the whole file. Some servers give a range with the status 200.
std::optional<ContentRange> content_range_of(const HttpReply& reply) {
  const std::string text = lower(reply.header("content-range"));
  if (text.empty() && reply.status == 200) return std::nullopt;
  const std::size_t dash = text.find('-');
  const std::size_t slash = text.find('/');
  if (text.starts_with("bytes ") && dash < slash && slash != std::string::npos) {
    const auto first = parse_unsigned(text.substr(6, dash - 6));
    const auto last = parse_unsigned(text.substr(dash + 1, slash - dash - 1));
    const auto total = parse_unsigned(text.substr(slash + 1));
    const auto length = parse_unsigned(reply.header("content-length"));
    if (first && last && total && *first <= *last && *last < *total) {
      const Range range{*first, *last + 1};
      if (length.value_or(range.size()) == range.size()) return ContentRange{range, *total};
      throw BadReply(fmt::format("it sends {} bytes for a range of {}", *length, range.size()));
    }
  }
  throw BadReply(fmt::format("its HTTP {} has the Content-Range {}", reply.status, quote(text)));
}

bool is_web_page(const HttpReply& reply, std::string_view body) {
  return lower(reply.header("content-type")).starts_with("text/html") && trim(body).starts_with('<') &&
         body.substr(0, 8).find('\0') == std::string_view::npos;
}

}  // namespace

/// Asks for a range of the pinned version, if there is one yet, and refuses any other.
class RemoteFile::FileErrand : public Errand {
 public:
  explicit FileErrand(RemoteFile& file) : file_(file) {}

  [[nodiscard]] std::string url() const override { return file_.store_.url_of(file_.path_); }

  void pass(const HttpReply& reply) override {
    if (file_.store_.contradicts(reply, file_.version())) file_.fail_changed();
  }

 protected:
  [[nodiscard]] std::vector<std::string> headers_for(Range range) const {
    std::vector<std::string> headers{fmt::format("Range: bytes={}-{}", range.begin, range.end - 1)};
    if (file_.sends_if_match_) headers.push_back(fmt::format("If-Match: \"{}\"", file_.version()));
    return headers;
  }

  /// Some servers ignore If-Match, so what they say is compared too.
  void require_same_version(const HttpReply& reply, std::optional<std::uint64_t> size) {
    pass(reply);
    if (!file_.is_pinned_) return;
    if (!file_.store_.is_immutable() && !file_.version().empty()) {
      const std::string version = bare_etag(reply.header(file_.version_is_date_ ? "last-modified" : "etag"));
      if (version.empty()) throw BadReply("it no longer says which version of the file it sends");
      if (version != file_.version()) file_.fail_changed();
    }
    if (size.value_or(file_.size()) != file_.size()) file_.fail_changed();
  }

  RemoteFile& file_;
};

class RemoteFile::StartErrand final : public FileErrand {
 public:
  using FileErrand::FileErrand;

  [[nodiscard]] std::vector<std::string> headers() const override {
    return headers_for({0, file_.start_bytes_wanted()});
  }

  void begin_body(const HttpReply& given) override {
    reply = given;
    text.clear();
    const std::optional<ContentRange> content = content_range_of(reply);
    if (content && (content->range.begin != 0 || content->range.end > file_.start_bytes_wanted()))
      throw BadReply("it sends another range than was asked for");
    size = content ? content->total : parse_unsigned(reply.header("content-length"));
    require_same_version(reply, size);
    if (file_.is_pinned_) size = file_.size();
    expected_ = content ? content->range.end : size.value_or(UINT64_MAX);
    is_cut_ = size && expected_ > largest_file_without_ranges;
    if (is_cut_) expected_ = file_.start_bytes_wanted();
  }

  bool take(std::string_view bytes) override {
    text.append(bytes);
    if (!size && text.size() > largest_file_without_ranges)
      throw BadReply("it tells no size, and serves no ranges");
    if (text.size() > expected_ && !is_cut_) throw BadReply("it sends more than it announced");
    return !is_cut_ || text.size() < expected_;
  }

  bool is_done(bool body_is_whole) override { return size ? text.size() >= expected_ : body_is_whole; }

  HttpReply reply;
  std::optional<std::uint64_t> size;
  std::string text;

 private:
  std::uint64_t expected_ = 0;
  bool is_cut_ = false;
};

class RemoteFile::RangeErrand final : public FileErrand {
 public:
  RangeErrand(RemoteFile& file, std::uint64_t offset, std::span<std::byte> into)
      : FileErrand(file), offset_(offset), into_(into) {}

  [[nodiscard]] std::vector<std::string> headers() const override { return headers_for(lacking()); }

  void begin_body(const HttpReply& reply) override {
    const std::optional<ContentRange> content = content_range_of(reply);
    require_same_version(reply, content ? std::optional(content->total) : std::nullopt);
    const Range range = content ? content->range : Range{0, file_.size()};
    const bool is_whole_file = parse_unsigned(reply.header("content-length")) == file_.size();
    if (range.begin != lacking().begin || range.end > lacking().end || (!content && !is_whole_file)) {
      throw BadReply(content ? "it sends another range than was asked for"
                             : "it ignores the Range header, which fst needs");
    }
    secured_before_reply_ = secured_;
    end_of_reply_ = secured_ + range.size();
  }

  bool take(std::string_view bytes) override {
    if (bytes.size() > end_of_reply_ - secured_) {
      secured_ = secured_before_reply_;  // none of it can be trusted
      throw BadReply("it sends more than it announced");
    }
    std::memcpy(&into_[secured_], bytes.data(), bytes.size());
    secured_ += bytes.size();
    return true;
  }

  bool is_done(bool /*body_is_whole*/) override { return secured_ == into_.size(); }
  [[nodiscard]] std::uint64_t bytes_secured() const override { return secured_; }

 private:
  [[nodiscard]] Range lacking() const { return {offset_ + secured_, offset_ + into_.size()}; }

  std::uint64_t offset_;
  std::span<std::byte> into_;
  std::uint64_t secured_ = 0;
  std::uint64_t secured_before_reply_ = 0;
  std::uint64_t end_of_reply_ = 0;
};

RemoteFile::RemoteFile(Client& client, Store& store, std::string path, std::optional<StoreEntry> listed)
    : client_(client),
      store_(store),
      path_(std::move(path)),
      is_pinned_(listed && !listed->version.empty()),
      pinned_(std::move(listed).value_or(StoreEntry{})),
      sends_if_match_(is_pinned_ && !store.is_immutable()) {}

/// Headers grow with their files, and a second request costs more than some bytes too many.
std::uint64_t RemoteFile::start_bytes_wanted() const {
  const bool is_text = lower(path_).ends_with(".json");
  if (!is_pinned_) return is_text ? MiB : 64 * KiB;
  return std::min(size(), is_text ? MiB : std::clamp(size() / 4096, 4 * KiB, 256 * KiB));
}

const Refusal* RemoteFile::pin() {
  const std::lock_guard lock(mutex_);
  return is_pinned_ && !refusal_ ? nullptr : fetch_start_locked();
}

const Refusal* RemoteFile::fetch_start() {
  const std::lock_guard lock(mutex_);
  return fetch_start_locked();
}

const Refusal* RemoteFile::fetch_start_locked() {
  if (refusal_) return &*refusal_;
  if (start_ || (is_pinned_ && size() == 0)) return nullptr;
  StartErrand start(*this);
  std::optional<Refusal> refusal = client_.run(store_, path_, start, &redirect_);
  const long status = refusal ? refusal->reply.status : 0;
  if (is_pinned_ && (status == 412 || status == 416)) fail_changed();
  if (!refusal && !is_pinned_ && is_web_page(start.reply, start.text)) {
    refusal = {start.reply,
               fmt::format("{} is a web page, such as a list of files or a form to log in. Give the "
                           "URL of the file itself.",
                           printable(path_))};
  }
  if (refusal && status != 416) return &*(refusal_ = std::move(refusal));
  if (!is_pinned_) {
    if (status == 416) start.text.clear();  // an empty file has no first byte
    const std::string_view etag = start.reply.header("etag");
    version_is_date_ = bare_etag(etag).empty();
    sends_if_match_ = !version_is_date_ && etag.starts_with('"') && !store_.is_immutable();
    pinned_.version = bare_etag(version_is_date_ ? start.reply.header("last-modified") : etag);
    pinned_.size = status == 416 ? 0 : start.size.value_or(start.text.size());
    is_pinned_ = true;
  }
  start_ = std::move(start.text);
  return nullptr;
}

std::string RemoteFile::identity() const {
  return fmt::format("{} {} {}", Url::parse(store_.url_of(path_)).without_secrets(), size(), version());
}

void RemoteFile::read(std::uint64_t offset, std::span<std::byte> into) {
  FST_ASSERT(offset <= size() && into.size() <= size() - offset);
  if (const std::lock_guard lock(mutex_); start_ && offset < start_->size()) {
    const std::size_t known = start_->copy(reinterpret_cast<char*>(into.data()), into.size(), offset);
    offset += known;
    into = into.subspan(known);
  }
  if (into.empty()) return;
  RangeErrand range(*this, offset, into);
  if (const std::optional<Refusal> refusal = client_.run(store_, path_, range, &redirect_)) {
    if (refusal->reply.status == 412 || refusal->reply.status == 416) fail_changed();
    throw Error(Failure::system, refusal->message);
  }
}

void RemoteFile::add_received_sum(ReceivedSum sum) {
  const std::lock_guard lock(mutex_);
  sums_.push_back(sum);
}

std::vector<ReceivedSum> RemoteFile::take_received_sums() {
  const std::lock_guard lock(mutex_);
  return std::exchange(sums_, {});
}

void RemoteFile::fail_changed() const {
  fail(Failure::system,
       "{} changed on the server after the checkpoint was opened. Let whatever writes it finish, then try "
       "again.",
       printable(path_));
}

}  // namespace fst
