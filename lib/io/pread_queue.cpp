#include <unistd.h>

#include <cerrno>
#include <deque>

#include "io/block_queue.hpp"

namespace fst {
namespace {

/// Does each read when it is reaped.
class PreadQueue final : public BlockQueue {
 public:
  void submit(const BlockRead& read) override { waiting_.push_back(read); }

  Completion reap() override {
    const BlockRead read = waiting_.front();
    waiting_.pop_front();
    const ssize_t got =
        pread(read.descriptor, read.into.data(), read.into.size(), static_cast<off_t>(read.offset));
    return {read.tag, got < 0 ? -errno : got};
  }

  [[nodiscard]] bool is_asynchronous() const override { return false; }

 private:
  std::deque<BlockRead> waiting_;
};

}  // namespace

std::unique_ptr<BlockQueue> make_block_queue(Io io, unsigned depth) {
  return io == Io::uring ? make_uring_queue(depth) : std::make_unique<PreadQueue>();
}

}  // namespace fst
