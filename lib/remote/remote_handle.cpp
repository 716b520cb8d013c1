#include "remote/remote_handle.hpp"

#include <algorithm>

#include "remote/blocks.hpp"
#include "sys/parallel.hpp"

namespace fst {
namespace {

/// No file system has this device number.
constexpr std::uint64_t remote_device = UINT64_MAX;

constexpr unsigned requests_a_read = 8;

class RemoteHandle final : public FileHandle {
 public:
  RemoteHandle(RemoteFile& file, std::unique_ptr<FileHandle> copy) : file_(file), copy_(std::move(copy)) {}

  [[nodiscard]] FileIdentity identity() const override {
    return {
        .device = remote_device, .inode = std::hash<std::string>{}(file_.identity()), .size = file_.size()};
  }

  void read(std::uint64_t offset, std::span<std::byte> into) const override {
    if (offset > file_.size() || into.size() > file_.size() - offset)
      fail_read(file_.path(), file_.size(), 0);
    if (copy_) return copy_->read(offset, into);
    // Threads that share a handle read here and there, so they needn't wait for one another's buffer.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || into.size() >= remote_block_bytes) return fetch(offset, into);
    if (offset < start_ || offset + into.size() > start_ + buffer_.size()) refill(offset, into.size());
    std::ranges::copy(std::span(buffer_).subspan(offset - start_, into.size()), into.begin());
  }

 private:
  void refill(std::uint64_t offset, std::uint64_t bytes) const {
    // What follows a file's first read is the rest of its header, and no more of the file is wanted.
    const bool follows = start_ > 0 && offset >= start_ && offset <= start_ + buffer_.size() + (64 * KiB);
    const std::uint64_t ahead = follows ? std::min<std::uint64_t>(4 * buffer_.size(), remote_block_bytes) : 0;
    std::vector<std::byte> buffer(std::min(std::max(bytes, ahead), file_.size() - offset));
    fetch(offset, buffer);
    buffer_ = std::move(buffer);
    start_ = offset;
  }

  void fetch(std::uint64_t offset, std::span<std::byte> into) const {
    parallel_for(divide_up(into.size(), remote_block_bytes), requests_a_read,
                 [&](std::size_t i, const std::stop_token&) {
                   const std::span<std::byte> rest = into.subspan(i * remote_block_bytes);
                   file_.read(offset + (i * remote_block_bytes),
                              rest.first(std::min<std::uint64_t>(rest.size(), remote_block_bytes)));
                 });
  }

  RemoteFile& file_;
  std::unique_ptr<FileHandle> copy_;
  mutable std::mutex mutex_;
  mutable std::uint64_t start_ = 0;
  mutable std::vector<std::byte> buffer_;
};

}  // namespace

std::unique_ptr<FileHandle> make_remote_handle(RemoteFile& file, std::unique_ptr<FileHandle> copy) {
  return std::make_unique<RemoteHandle>(file, std::move(copy));
}

}  // namespace fst
