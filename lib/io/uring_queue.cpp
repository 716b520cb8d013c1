#include <liburing.h>

#include <cerrno>

#include "io/block_queue.hpp"
#include "sys/fail.hpp"

namespace fst {
namespace {

/// Buffers are not registered: that counts against memlock, and gains nothing on huge pages.
class UringQueue final : public BlockQueue {
 public:
  explicit UringQueue(unsigned depth) {
    const int error = -io_uring_queue_init(depth, &ring_, 0);
    if (error == 0) return;
    fail(Failure::unavailable, "io_uring is not available: {}{}", errno_text(error),
         error == EPERM || error == ENOSYS
             ? " (a seccomp profile such as Docker's, or kernel.io_uring_disabled, forbids it)"
             : " (each thread needs a ring, which takes a descriptor and memory: raise `ulimit -n`, or lower "
               "--threads)");
  }
  UringQueue(const UringQueue&) = delete;

  ~UringQueue() override {
    io_uring_cqe* entry = nullptr;
    for (; in_flight_ > 0 && wait(entry) == 0; --in_flight_) io_uring_cqe_seen(&ring_, entry);
    io_uring_queue_exit(&ring_);
  }

  void submit(const BlockRead& read) override {
    // The ring would hand such a read to a kernel thread, and its bytes to another core's cache.
    if (read.descriptor == read.file->file().descriptor() && !read.file->reads_without_waiting()) {
      plain_->submit(read);
      ++plain_reads_;
      return;
    }
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_read(entry, read.descriptor, read.into.data(), read.into.size(), read.offset);
    entry->user_data = read.tag;
    send();
  }

  Completion reap() override {
    if (plain_reads_ > 0) {
      --plain_reads_;
      return plain_->reap();
    }
    io_uring_cqe* entry = nullptr;
    if (const int error = -wait(entry)) fail_call(error);
    const Completion completion{static_cast<unsigned>(entry->user_data), entry->res};
    io_uring_cqe_seen(&ring_, entry);
    --in_flight_;
    return completion;
  }

  [[nodiscard]] bool is_asynchronous() const override { return true; }

  /// A sandbox may allow making a ring and forbid using it.
  void try_out() {
    io_uring_prep_nop(io_uring_get_sqe(&ring_));
    send();
    reap();
    io_uring_probe* probe = io_uring_get_probe_ring(&ring_);
    const bool reads = probe != nullptr && io_uring_opcode_supported(probe, IORING_OP_READ) != 0;
    io_uring_free_probe(probe);
    if (!reads) fail(Failure::unavailable, "io_uring cannot read files here: it needs Linux 5.6 or later");
  }

 private:
  [[noreturn]] static void fail_call(int error) {
    fail(Failure::system, "io_uring failed: {}", errno_text(error));
  }

  void send() {
    int result = 0;
    while ((result = io_uring_submit(&ring_)) == -EINTR || result == -EAGAIN) continue;
    if (result < 0) fail_call(-result);
    ++in_flight_;
  }

  int wait(io_uring_cqe*& entry) {
    int result = 0;
    while ((result = io_uring_wait_cqe(&ring_, &entry)) == -EINTR) continue;
    return result;
  }

  io_uring ring_{};
  unsigned in_flight_ = 0;
  std::unique_ptr<BlockQueue> plain_ = make_block_queue(Io::pread, 1);
  unsigned plain_reads_ = 0;
};

}  // namespace

std::unique_ptr<BlockQueue> make_uring_queue(unsigned depth) { return std::make_unique<UringQueue>(depth); }

std::string why_no_uring() {
  try {
    UringQueue(1).try_out();
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace fst
