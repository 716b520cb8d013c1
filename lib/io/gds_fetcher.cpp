#include "io/gds_fetcher.hpp"

#include <atomic>

#include "io/cufile_settings.hpp"
#include "io/gds_library.hpp"
#include "io/local_fetcher.hpp"
#include "sys/assert.hpp"

namespace fst {
namespace {

/// Starting the library needs a GPU context.
GdsLibrary& start_gds(const FetchRequest& request) {
  const auto selected = request.select_device(0);
  return open_gds(request.devices.front().kind);
}

class GdsFetcher final : public Fetcher {
 public:
  GdsFetcher(std::unique_ptr<FileTable> files, FetchRequest request)
      : files_(std::move(files)), request_(std::move(request)) {
    require_gds(request_.devices.front().kind);
    if (request_.select_device) library_ = &start_gds(request_);
  }

  FetchTraits probe() override {
    const bool cold = request_.direct == Direct::on || files_->looks_cold();
    return {.io = Io::gds,
            .cold = cold,
            .lands_on_device = true,
            .best_read_bytes = best_local_read_bytes(cold),
            .gds_native = library_ != nullptr ? library_->is_native() : std::nullopt};
  }

  std::unique_ptr<Reader> make_reader(const ReaderUse& /*use*/) override {
    FST_ASSERT(library_ != nullptr);
    return std::make_unique<GdsReader>(*this);
  }

  std::shared_ptr<void> register_buffer(unsigned device, std::span<std::byte> buffer) override {
    const auto selected = request_.select_device(device);
    return library_->register_buffer(buffer);
  }

  void check_unchanged() override { files_->check_unchanged(); }

  [[nodiscard]] FetchTotals totals() const override {
    return {.bytes = bytes_, .direct_bytes = direct_bytes_, .device_bytes = bytes_};
  }

  [[nodiscard]] Diagnostics diagnostics() const override {
    Diagnostics remarks;
    const bool wanted = request_.direct == Direct::on;
    if (library_ != nullptr && request_.direct != Direct::automatic && bypasses_cache(wanted) != wanted) {
      remarks.warn(
          "gds-direct-ignored",
          fmt::format("--direct {} may not hold, since hipFile opens the files again for itself. Its direct "
                      "path goes around the page cache, and its compatibility mode through it.",
                      name_of(request_.direct)));
    }
    return remarks;
  }

 private:
  /// Nothing where that can't be known.
  [[nodiscard]] std::optional<bool> bypasses_cache(bool opened_direct) const {
    return library_->mode().reopens_files ? library_->is_native() : opened_direct;
  }

  class GdsReader final : public Reader {
   public:
    explicit GdsReader(GdsFetcher& fetcher) : fetcher_(fetcher) {}

    /// One request covers all that is wanted, gaps included.
    bool submit(Read& read) override {
      read.landed = read.buffer;
      wanted_ranges(read, read.range.size(), ranges_);
      if (ranges_.empty()) return false;
      const auto selected = fetcher_.request_.select_device(read.device);
      const auto file = fetcher_.files_->open(read.file);
      const int direct = fetcher_.request_.direct == Direct::off ? -1 : file->direct_descriptor();
      GdsLibrary& library = *fetcher_.library_;
      handle_ = library.register_file(file, direct >= 0 ? direct : file->file().descriptor());

      const std::uint64_t buffer_begin = round_down(read.range.begin, read_alignment);
      const std::uint64_t begin = round_down(ranges_.front().begin, read_alignment);
      const std::uint64_t block_end = round_up(ranges_.back().end, read_alignment);
      const std::uint64_t end =
          library.mode().needs_whole_blocks ? block_end : std::min(block_end, file->size());
      std::byte* buffer = read.buffer - (read.range.begin - buffer_begin);
      const std::string& path = file->file().path();
      std::uint64_t at = begin;
      while (at < ranges_.back().end) {
        const std::uint64_t got = library.read(handle_.get(), path, {at, end}, buffer, at - buffer_begin);
        if (got == 0) fail_read(path, at, 0);
        at += got;
      }
      fetcher_.bytes_ += at - begin;
      if (fetcher_.bypasses_cache(direct >= 0) == true) fetcher_.direct_bytes_ += at - begin;
      return false;
    }

    Read& reap() override { fail_assertion("a GDS read is in the background", __FILE_NAME__, __LINE__); }

   private:
    GdsFetcher& fetcher_;
    std::vector<Range> ranges_;
    std::shared_ptr<void> handle_;  ///< kept, since the next read is likely to be of the same file
  };

  std::unique_ptr<FileTable> files_;
  FetchRequest request_;
  GdsLibrary* library_ = nullptr;
  std::atomic<std::uint64_t> bytes_ = 0;
  std::atomic<std::uint64_t> direct_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Fetcher> make_gds_fetcher(std::unique_ptr<FileTable> files, const FetchRequest& request) {
  return std::make_unique<GdsFetcher>(std::move(files), request);
}

std::string why_no_native_gds(FileTable& files, const FetchRequest& request) {
  // hipFile accepts any file, and shows only by a failed read that it has no direct path.
  if (request.devices.size() > 1 || request.devices.front().kind != DeviceKind::cuda)
    return "the load is not to one NVIDIA GPU";
  if (std::string reason = why_cufile_is_not_worth_starting(); !reason.empty()) return reason;
  if (request.direct == Direct::off) return "--direct is off";
  if (request.direct != Direct::on && !files.looks_cold()) return "the files are in the page cache";
  if (!request.select_device) return "a plan opens no GPU to find out";
  try {
    GdsLibrary& library = start_gds(request);
    if (library.is_native() != true) return "cuFile may fall back to its compatibility mode";
    for (std::uint32_t i = 0; i < files.size(); ++i) {
      const auto file = files.open(i);
      library.register_file(file, file->direct_descriptor());
    }
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace fst
