// The pread and mmap engines, which do each read when it is reaped.
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <deque>
#include <mutex>

#include "io/reader.hpp"

namespace fst {
namespace {

class BlockingReader : public Reader {
 public:
  void submit(const Read& read) final { waiting_.push_back(read); }

  Completion reap() final {
    const Read read = waiting_.front();
    waiting_.pop_front();
    return {read.tag, perform(read)};
  }

  [[nodiscard]] bool is_asynchronous() const final { return false; }

 private:
  virtual std::int64_t perform(const Read& read) = 0;

  std::deque<Read> waiting_;
};

class PreadReader final : public BlockingReader {
  std::int64_t perform(const Read& read) override {
    const ssize_t got =
        pread(read.descriptor, read.into.data(), read.into.size(), static_cast<off_t>(read.offset));
    return got < 0 ? -errno : got;
  }
};

/// Touching a mapping past a file's new end, or where the disk fails, raises SIGBUS. While any guard lives, a
/// thread that has set `escape` jumps there instead; any other SIGBUS goes to the handler that was there
/// before.
class BusErrorGuard {
 public:
  static inline thread_local sigjmp_buf* escape = nullptr;

  BusErrorGuard() {
    const std::lock_guard lock(mutex_);
    if (guards_++ > 0) return;
    struct sigaction action{};
    action.sa_handler = on_signal;
    sigaction(SIGBUS, &action, &previous_);
  }
  BusErrorGuard(const BusErrorGuard&) = delete;

  ~BusErrorGuard() {
    const std::lock_guard lock(mutex_);
    if (--guards_ == 0) sigaction(SIGBUS, &previous_, nullptr);
  }

 private:
  static void on_signal(int /*signal*/) {
    if (escape != nullptr) siglongjmp(*escape, 1);
    sigaction(SIGBUS, &previous_, nullptr);  // the access is tried again, and faults into that handler
  }

  static inline std::mutex mutex_;
  static inline unsigned guards_ = 0;
  static inline struct sigaction previous_{};
};

class MmapReader final : public BlockingReader {
  std::int64_t perform(const Read& read) override {
    const std::byte* mapped = read.file->mapped();
    sigjmp_buf escape;
    if (sigsetjmp(escape, 1) != 0) {
      BusErrorGuard::escape = nullptr;
      return read.file->file().identity().size < read.offset + read.into.size() ? 0 : -EIO;
    }
    BusErrorGuard::escape = &escape;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    std::memcpy(read.into.data(), mapped + read.offset, read.into.size());
    std::atomic_signal_fence(std::memory_order_seq_cst);
    BusErrorGuard::escape = nullptr;
    return std::ssize(read.into);
  }

  BusErrorGuard guard_;
};

}  // namespace

std::unique_ptr<Reader> make_reader(Io io, unsigned depth) {
  if (io == Io::uring) return make_uring_reader(depth);
  if (io == Io::mmap) return std::make_unique<MmapReader>();
  return std::make_unique<PreadReader>();
}

}  // namespace fst
