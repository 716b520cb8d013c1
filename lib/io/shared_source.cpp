#include "io/shared_source.hpp"

#include <fmt/ranges.h>

#include <atomic>
#include <filesystem>
#include <mutex>

#include "sys/machine.hpp"
#include "sys/roll_call.hpp"
#include "sys/stopwatch.hpp"

namespace fst {
namespace {

/// Ranks that start together see one another well within this, and a lone rank reads little in vain.
constexpr double seconds_of_doubt = 0.2;

struct Neighbours {
  Company company;
  std::shared_ptr<RollCall> readers;    ///< of the same files
  std::shared_ptr<RollCall> cpu_users;  ///< that load from the same folder on the same CPUs

  [[nodiscard]] bool are_reading() const {
    return company == Company::certain || (company != Company::impossible && readers->count() > 1);
  }
};

class SharedFetcher final : public Fetcher {
 public:
  SharedFetcher(std::unique_ptr<Fetcher> fetcher, Neighbours neighbours, Log log)
      : fetcher_(std::move(fetcher)), neighbours_(std::move(neighbours)), log_(log) {}

  FetchTraits probe() override {
    FetchTraits traits = fetcher_->probe();
    can_share_ = neighbours_.company != Company::impossible && !traits.lands_on_device;
    traits.shares = can_share_ && (neighbours_.company == Company::likely || has_company());
    traits.processes = neighbours_.cpu_users->count();
    return traits;
  }

  void expect(std::span<const FileRange> ranges) override { fetcher_->expect(ranges); }

  std::unique_ptr<Reader> make_reader(const ReaderUse& use) override {
    std::call_once(reading_started_, [&] { reading_.emplace(); });
    return std::make_unique<SharedReader>(*this, fetcher_->make_reader(use));
  }

  std::shared_ptr<void> register_buffer(unsigned device, std::span<std::byte> buffer) override {
    return fetcher_->register_buffer(device, buffer);
  }
  std::shared_ptr<const std::byte> lend(std::uint32_t file, Range range, const PinPages& pin) override {
    return fetcher_->lend(file, range, pin);
  }
  void release(std::uint32_t file, Range range) override { fetcher_->release(file, range); }
  void check_unchanged() override { fetcher_->check_unchanged(); }
  [[nodiscard]] FetchTotals totals() const override { return fetcher_->totals(); }
  [[nodiscard]] Diagnostics diagnostics() const override { return fetcher_->diagnostics(); }

 private:
  class SharedReader final : public Reader {
   public:
    SharedReader(SharedFetcher& fetcher, std::unique_ptr<Reader> reader)
        : fetcher_(fetcher), reader_(std::move(reader)) {}

    bool submit(Read& read) override {
      read.shared = fetcher_.shares_now();
      return reader_->submit(read);
    }
    Read& reap() override { return reader_->reap(); }
    void show(const Read& read, const std::function<void(const std::byte*)>& look) override {
      reader_->show(read, look);
    }

   private:
    SharedFetcher& fetcher_;
    std::unique_ptr<Reader> reader_;
  };

  /// Once true it stays so: a rank that has finished may be followed by another that is late.
  bool has_company() {
    if (!had_company_ && neighbours_.are_reading() && !had_company_.exchange(true))
      log_.debug("reads are shared through the page cache, as other processes want the same files");
    return had_company_;
  }

  bool shares_now() {
    return can_share_ && (has_company() ||
                          (neighbours_.company == Company::likely && reading_->seconds() < seconds_of_doubt));
  }

  std::unique_ptr<Fetcher> fetcher_;
  Neighbours neighbours_;
  Log log_;
  std::atomic<bool> can_share_ = false;
  std::atomic<bool> had_company_ = false;
  std::once_flag reading_started_;
  std::optional<Stopwatch> reading_;
};

class SharedSource final : public Source {
 public:
  SharedSource(const Source& source, Neighbours neighbours)
      : source_(source), neighbours_(std::move(neighbours)) {}

  [[nodiscard]] std::unique_ptr<FileHandle> open(const std::string& path) const override {
    return source_.open(path);
  }

  [[nodiscard]] std::unique_ptr<FileHandle> reopen(const SourceFile& file) const override {
    return source_.reopen(file);
  }
  void settle(std::span<const SourceFile> files) const override { source_.settle(files); }

  [[nodiscard]] std::unique_ptr<Fetcher> make_fetcher(std::span<const SourceFile> files,
                                                      const FetchRequest& request) const override {
    FetchRequest shared = request;
    shared.will_share = neighbours_.are_reading();
    return std::make_unique<SharedFetcher>(source_.make_fetcher(files, shared), neighbours_, request.log);
  }

 private:
  const Source& source_;
  Neighbours neighbours_;
};

}  // namespace

std::unique_ptr<Source> make_shared_source(const Source& source, std::span<const SourceFile> files,
                                           Company company) {
  const SourceFile& first = files.front();
  std::error_code ignored;
  const auto folder = std::filesystem::weakly_canonical(
      std::filesystem::absolute(first.path, ignored).parent_path(), ignored);
  return std::make_unique<SharedSource>(
      source,
      Neighbours{company,
                 RollCall::join(fmt::format("file {} {}", first.identity.device, first.identity.inode)),
                 RollCall::join(fmt::format("cpus {} {}", fmt::join(allowed_cpus(), ","), folder.string()))});
}

}  // namespace fst
