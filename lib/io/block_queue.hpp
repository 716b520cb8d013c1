// System calls that read from descriptors: io_uring or pread. What to do after a short or failed read is left
// to LocalReader.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "fst/options.hpp"
#include "io/open_file.hpp"

namespace fst {

struct BlockRead {
  const OpenFile* file = nullptr;
  int descriptor = -1;  ///< the file's buffered or direct one
  std::uint64_t offset = 0;
  std::span<std::byte> into;
  unsigned tag = 0;
};

struct Completion {
  unsigned tag = 0;
  std::int64_t result = 0;  ///< the bytes read, which may be fewer than asked, or minus an errno
};

/// One thread's reads. Destroying it waits for those in flight, since a disk read can't be cancelled.
class BlockQueue {
 public:
  virtual ~BlockQueue() = default;

  virtual void submit(const BlockRead& read) = 0;

  /// Waits for any one of the submitted reads.
  virtual Completion reap() = 0;

  /// Whether submitted reads go on while the thread does something else.
  [[nodiscard]] virtual bool is_asynchronous() const = 0;
};

/// For Io::uring or pread, and at most `depth` reads at once.
std::unique_ptr<BlockQueue> make_block_queue(Io io, unsigned depth);
std::unique_ptr<BlockQueue> make_uring_queue(unsigned depth);

/// Why io_uring can't be used here; empty if it can.
std::string why_no_uring();

}  // namespace fst
