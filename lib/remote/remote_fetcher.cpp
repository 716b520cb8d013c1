#include "remote/remote_fetcher.hpp"

#include <condition_variable>
#include <deque>
#include <thread>

#include "ops/crc.hpp"
#include "remote/blocks.hpp"
#include "remote/exchange.hpp"
#include "sys/cancel.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// A smaller gap arrives sooner than the reply to another request would.
constexpr std::uint64_t smallest_remote_gap = MiB;

/// Each read in flight has a thread, which spreads the work of TLS over the cores.
class RemoteReader final : public Reader {
 public:
  explicit RemoteReader(std::function<void(Read&)> fill) : fill_(std::move(fill)) {}

  ~RemoteReader() override {
    for (std::jthread& thread : threads_) thread.request_stop();
  }

  bool submit(Read& read) override {
    const std::lock_guard lock(mutex_);
    if (++unreaped_ > threads_.size()) start_thread();
    queued_.push_back(&read);
    submitted_.notify_one();
    return true;
  }

  Read& reap() override {
    std::unique_lock lock(mutex_);
    while (!completed_.wait_for(lock, cancel_interval, [&] { return error_ || !complete_.empty(); }))
      check_cancelled();
    if (error_) std::rethrow_exception(error_);
    Read& read = *complete_.front();
    complete_.pop_front();
    --unreaped_;
    return read;
  }

 private:
  void start_thread() {
    try {
      threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
    } catch (const std::system_error& error) {
      fail(Failure::system,
           "cannot start a thread: {}. Raise the memory or process limit, or lower --queue-depth.",
           error.what());
    }
  }

  void serve(const std::stop_token& stop) {
    const CancelScope scope(stop);
    std::unique_lock lock(mutex_);
    while (submitted_.wait(lock, stop, [&] { return !queued_.empty(); }) && !stop.stop_requested()) {
      Read& read = *queued_.front();
      queued_.pop_front();
      lock.unlock();
      try {
        fill_(read);
        lock.lock();
        complete_.push_back(&read);
      } catch (...) {
        if (!lock) lock.lock();
        if (!error_) error_ = std::current_exception();
      }
      completed_.notify_one();
    }
  }

  std::function<void(Read&)> fill_;
  std::mutex mutex_;
  std::condition_variable_any submitted_;
  std::condition_variable completed_;
  std::deque<Read*> queued_;
  std::deque<Read*> complete_;
  std::size_t unreaped_ = 0;
  std::exception_ptr error_;
  std::vector<std::jthread> threads_;  // last, so that they end first
};

class RemoteFetcher final : public Fetcher {
 public:
  RemoteFetcher(Client& client, std::vector<FileToFetch> files, FetchRequest request)
      : client_(client), files_(std::move(files)), request_(std::move(request)) {
    for (const FileToFetch& file : files_) remote_files_.push_back(file.remote);
  }

  /// Idle connections would hold descriptors and buffers for as long as the tensors live.
  ~RemoteFetcher() override {
    if (has_run_) client_.close_idle_connections();
  }

  FetchTraits probe() override {
    FetchTraits traits{
        .io = Io::http, .cold = true, .queues_reads = true, .best_read_bytes = best_read_bytes()};
    // With rings, the budget counts a descriptor for each read in flight.
    traits.descriptors = {
        .spare = spare_descriptors() / descriptors_a_request, .files = SIZE_MAX, .rings = true};
    // Ranks must want the same blocks at the same time, and a kept file is best written in order.
    traits.wants_file_order = true;
    return traits;
  }

  void expect(std::span<const FileRange> ranges) override {
    if (!std::exchange(has_run_, true) && request_.ranks_nearby > 1 && files_.front().kept == nullptr) {
      exchange_ = Exchange::join(remote_files_, {request_.ranks_nearby, request_.will_share ? 2.0 : 1.0});
      request_.log.debug("fetched blocks {} shared with other ranks on this machine",
                         exchange_ ? "are" : "can't be");
    }
    if (exchange_) exchange_->expect(ranges);
  }

  std::unique_ptr<Reader> make_reader(const ReaderUse& /*use*/) override {
    return std::make_unique<RemoteReader>([this](Read& read) { fill(read); });
  }

  /// Every reply was checked as it came, so this only ends the run.
  void check_unchanged() override {
    if (exchange_) exchange_->expect({});
    for (const auto& [remote, kept, data_offset] : files_) {
      if (kept == nullptr || kept->is_complete()) continue;
      // No load reads a block that holds only the header.
      for (const std::uint64_t block : kept->lacking_blocks(round_down(data_offset, remote_block_bytes)))
        kept->keep_block(block);
      kept->finish_if_whole();
    }
  }

  [[nodiscard]] FetchTotals totals() const override {
    FetchTotals totals{.bytes = bytes_, .shared_bytes = shared_bytes_};
    totals.fetched_bytes = client_.traffic().bytes - traffic_before_.bytes;
    return totals;
  }

  [[nodiscard]] Diagnostics diagnostics() const override {
    Diagnostics diagnostics;
    const Traffic now = client_.traffic();
    if (const std::uint64_t retries = now.retries - traffic_before_.retries; retries > 0) {
      diagnostics.note(
          "requests-retried",
          fmt::format("{} of {} failed or expired, and were made again. --verbose shows why.", retries,
                      format_count(now.requests - traffic_before_.requests, "request")));
    }
    return diagnostics;
  }

 private:
  /// The bytes in flight are fixed, so larger requests mean fewer connections. A store limits each
  /// connection's rate, but a few CPUs can't keep up with many anyway, and each request costs both ends some
  /// time.
  [[nodiscard]] std::uint64_t best_read_bytes() const {
    const bool goes_by_blocks =
        request_.ranks_nearby > 1 || (!files_.empty() && files_.front().kept != nullptr);
    return goes_by_blocks || usable_cpus() > 4 ? remote_block_bytes : 2 * remote_block_bytes;
  }

  void fill(Read& read) {
    const FileToFetch& file = files_[read.file];
    std::byte* start = read.final_place != nullptr ? read.final_place : read.buffer;
    std::vector<Range> ranges{read.range};
    if (!exchange_) wanted_ranges(read, smallest_remote_gap, ranges);
    for (const Range range : ranges) {
      const std::span<std::byte> into(start + (range.begin - read.range.begin), range.size());
      if (file.kept != nullptr) {
        file.kept->read(range.begin, into);
      } else if (exchange_) {
        shared_bytes_ += exchange_->read(read.file, range.begin, into);
      } else {
        file.remote->read(range.begin, into);
      }
      bytes_ += range.size();
      if (request_.keeps_sums) file.remote->add_received_sum({range, crc_extend(0, into)});
    }
    read.landed = start;
  }

  Client& client_;
  std::vector<FileToFetch> files_;
  std::vector<RemoteFile*> remote_files_;
  FetchRequest request_;
  Traffic traffic_before_ = client_.traffic();
  bool has_run_ = false;
  std::unique_ptr<Exchange> exchange_;
  std::atomic<std::uint64_t> bytes_ = 0;
  std::atomic<std::uint64_t> shared_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Fetcher> make_remote_fetcher(Client& client, std::vector<FileToFetch> files,
                                             const FetchRequest& request) {
  return std::make_unique<RemoteFetcher>(client, std::move(files), request);
}

}  // namespace fst
