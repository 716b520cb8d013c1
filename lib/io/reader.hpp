// An I/O engine: submit reads, reap them. It knows no tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "fst/options.hpp"
#include "io/open_file.hpp"

namespace fst {

struct Read {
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
class Reader {
 public:
  virtual ~Reader() = default;

  virtual void submit(const Read& read) = 0;

  /// Waits for any one of the submitted reads.
  virtual Completion reap() = 0;

  /// Whether submitted reads go on while the thread does something else.
  [[nodiscard]] virtual bool is_asynchronous() const = 0;
};

/// For Io::uring or pread, and at most `depth` reads at once.
std::unique_ptr<Reader> make_reader(Io io, unsigned depth);
std::unique_ptr<Reader> make_uring_reader(unsigned depth);

/// Why io_uring can't be used here; empty if it can.
std::string why_no_uring();

}  // namespace fst
