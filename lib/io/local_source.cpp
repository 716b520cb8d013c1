// Local files as a Source, and the choice of the engine that reads them.
#include <fcntl.h>

#include "io/gds_fetcher.hpp"
#include "io/local_fetcher.hpp"
#include "io/source.hpp"
#include "sys/fail.hpp"

namespace fst {
namespace {

class LocalHandle final : public FileHandle {
 public:
  explicit LocalHandle(File file) : file_(std::move(file)) {}

  [[nodiscard]] FileIdentity identity() const override { return file_.identity(); }
  void read(std::uint64_t offset, std::span<std::byte> into) const override { file_.read(offset, into); }

 private:
  File file_;
};

LocalEngine choose_local_engine(const FetchRequest& request) {
  LocalEngine engine{.io = request.io, .direct = request.direct, .may_map = request.io == Io::automatic};
  if (request.io == Io::mmap) {
    if (request.direct == Direct::on) {
      fail(Failure::usage,
           "--io mmap always reads through the page cache: drop --direct on, or choose another engine.");
    }
    engine.direct = Direct::off;
  } else if (request.io != Io::pread) {
    const std::string reason = why_no_uring();
    engine.io = reason.empty() ? Io::uring : Io::pread;
    if (!reason.empty() && request.io == Io::uring)
      fail(Failure::unavailable, "{}. Use --io auto or --io pread.", reason);
    if (!reason.empty()) engine.diagnostics.note("uring-unavailable", reason + ", so pread is used.");
  }
  engine.make_queue = [io = engine.io](unsigned depth) { return make_block_queue(io, depth); };
  return engine;
}

class LocalSource final : public Source {
 public:
  [[nodiscard]] std::unique_ptr<FileHandle> open(const std::string& path) const override {
    File file = File::open(path, Failure::checkpoint);
    posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_RANDOM);
    return std::make_unique<LocalHandle>(std::move(file));
  }

  [[nodiscard]] std::unique_ptr<FileHandle> reopen(const SourceFile& file) const override {
    return std::make_unique<LocalHandle>(fst::reopen(file));
  }

  [[nodiscard]] std::unique_ptr<Fetcher> make_fetcher(std::span<const SourceFile> files,
                                                      const FetchRequest& request) const override {
    auto table = std::make_unique<FileTable>(files);
    if (request.io == Io::gds) return make_gds_fetcher(std::move(table), request);
    if (request.io == Io::automatic) {
      const std::string reason =
          request.will_share ? "other processes share these reads" : why_no_native_gds(*table, request);
      if (reason.empty()) return make_gds_fetcher(std::move(table), request);
      request.log.debug("GPUDirect Storage is not used: {}", reason);
    }
    LocalEngine engine = choose_local_engine(request);
    request.log.debug(
        "the engine is {}{}", name_of(engine.io),
        engine.may_map ? ", with a mapping for cached ranges where that is faster" : ", as asked");
    return make_local_fetcher(std::move(table), std::move(engine));
  }
};

}  // namespace

const Source& local_source() {
  static const auto& source = *new LocalSource;  // never destroyed, since a thread may still load at exit
  return source;
}

}  // namespace fst
