// Local files as a Source, and the choice of the engine that reads them.
#include <fcntl.h>

#include "io/gds_fetcher.hpp"
#include "io/local_fetcher.hpp"
#include "io/source.hpp"
#include "io/unchanged.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"

namespace fst {
namespace {

class LocalHandle final : public FileHandle {
 public:
  explicit LocalHandle(File file) : file_(std::move(file)) {}

  [[nodiscard]] FileIdentity identity() const override { return file_.identity(); }
  void read(std::uint64_t offset, std::span<std::byte> into) const override { file_.read(offset, into); }
  [[nodiscard]] bool may_be_renumbered() const override { return mount_of(file_).renumbers_files(); }

 private:
  File file_;
};

/// Gives up first the rings and then direct reads, where those were left to us, until a few threads can run.
void fit_into_descriptors(const FetchRequest& request, LocalEngine& engine) {
  DescriptorBudget& budget = engine.descriptors;
  budget.rings = engine.io == Io::uring;
  budget.direct = engine.direct != Direct::off;
  const auto is_enough = [&] {
    return budget.allows(request.threads != 0 ? request.threads : 4, std::max(request.depth, 1U));
  };
  const auto note = [&](std::string_view consequence) {
    engine.diagnostics.note("descriptors-few",
                            fmt::format("Few file descriptors are free (ulimit -n), so {}.", consequence));
  };
  if (!is_enough() && budget.rings && request.io == Io::automatic) {
    engine.io = Io::pread;
    budget.rings = false;
    note("pread is used in place of io_uring");
  }
  if (!is_enough() && engine.direct == Direct::automatic) {
    engine.direct = Direct::off;
    budget.direct = false;
    note("cold reads go through the page cache");
  }
}

/// Reads in order are preads through the page cache, so they suit no other explicit choice.
bool allows_reads_in_order(const FetchRequest& request) {
  return (request.io == Io::automatic || request.io == Io::pread) && request.direct != Direct::on;
}

/// `streaming_mount` is the type of the one that the files are on, or empty.
LocalEngine choose_local_engine(const FetchRequest& request, const DescriptorBudget& descriptors,
                                const std::string& streaming_mount) {
  LocalEngine engine{.io = request.io,
                     .direct = request.direct,
                     .may_map = request.io == Io::automatic,
                     .may_lose_queue = request.io == Io::automatic,
                     .descriptors = descriptors,
                     .reads_in_order = allows_reads_in_order(request),
                     .on_streaming_mount = !streaming_mount.empty()};
  if (engine.on_streaming_mount && !engine.reads_in_order) {
    engine.diagnostics.warn(
        "mount-out-of-order",
        fmt::format(
            "With {}, reads are not in order, so the {} mount may download the checkpoint many times "
            "over. If it is slow, leave that option out.",
            request.direct == Direct::on ? "--direct on" : fmt::format("--io {}", name_of(request.io)),
            streaming_mount));
  }
  if (engine.on_streaming_mount && engine.reads_in_order) {
    engine.io = Io::pread;
    engine.diagnostics.note(
        "mount-in-order",
        fmt::format("The checkpoint is on a {} mount, so each file is read from front to back.",
                    streaming_mount));
  } else if (request.io == Io::mmap) {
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
  fit_into_descriptors(request, engine);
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

  void settle(std::span<const SourceFile> files) const override { fst::settle(files); }

  [[nodiscard]] std::unique_ptr<Fetcher> make_fetcher(std::span<const SourceFile> files,
                                                      const FetchRequest& request) const override {
    // The other half is for a save, the GPU runtime and the rest of the program.
    const DescriptorBudget descriptors{.spare = divide_up(spare_descriptors(), 2), .files = files.size()};
    auto table = std::make_unique<FileTable>(files, descriptors.files_kept());
    if (request.io == Io::gds) return make_gds_fetcher(std::move(table), request);
    const std::string streaming_mount = table->streaming_mount();
    if (request.io == Io::automatic && streaming_mount.empty()) {
      const std::string reason =
          request.will_share ? "other processes share these reads" : why_no_native_gds(*table, request);
      if (reason.empty()) return make_gds_fetcher(std::move(table), request);
      request.log.debug("GPUDirect Storage is not used: {}", reason);
    }
    LocalEngine engine = choose_local_engine(request, descriptors, streaming_mount);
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
