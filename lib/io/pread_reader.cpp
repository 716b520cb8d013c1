#include <unistd.h>

#include <cerrno>
#include <deque>

#include "io/reader.hpp"

namespace fst {
namespace {

/// Does each read when it is reaped.
class PreadReader final : public Reader {
 public:
  void submit(const Read& read) override { waiting_.push_back(read); }

  Completion reap() override {
    const Read read = waiting_.front();
    waiting_.pop_front();
    const ssize_t got =
        pread(read.descriptor, read.into.data(), read.into.size(), static_cast<off_t>(read.offset));
    return {read.tag, got < 0 ? -errno : got};
  }

  [[nodiscard]] bool is_asynchronous() const override { return false; }

 private:
  std::deque<Read> waiting_;
};

}  // namespace

std::unique_ptr<Reader> make_reader(Io io, unsigned depth) {
  return io == Io::uring ? make_uring_reader(depth) : std::make_unique<PreadReader>();
}

}  // namespace fst
