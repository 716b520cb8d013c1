#include "bench/page_cache.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "io/open_file.hpp"
#include "sys/numbers.hpp"
#include "sys/parallel.hpp"

namespace fst::bench {
namespace {

std::optional<double> resident_share(std::span<const SourceFile> files) {
  std::uint64_t resident = 0;
  std::uint64_t total = 0;
  for (const SourceFile& source : files) {
    const auto bytes = OpenFile(source).resident_bytes({0, source.identity.size});
    if (!bytes) return std::nullopt;
    resident += *bytes;
    total += source.identity.size;
  }
  return static_cast<double>(resident) / static_cast<double>(total);
}

void evict(std::span<const SourceFile> files, const std::function<void()>& poll) {
  for (const SourceFile& source : files) {
    poll();
    const File file = reopen(source);
    // Dirty pages can't be dropped. Whether either call worked shows in the pages that stay.
    fdatasync(file.descriptor());
    posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  }
}

void read_in(std::span<const SourceFile> files, const std::function<void()>& poll) {
  constexpr std::uint64_t stretch = 64 * MiB;
  constexpr unsigned threads = 16;
  std::vector<std::pair<const SourceFile*, std::uint64_t>> starts;
  for (const SourceFile& source : files) {
    for (std::uint64_t at = 0; at < source.identity.size; at += stretch) starts.emplace_back(&source, at);
  }
  const auto read_stretch = [&](std::size_t i, const std::stop_token& stop) {
    const auto [source, start] = starts[i];
    const File file = reopen(*source);
    const std::uint64_t end = std::min(start + stretch, source->identity.size);
    std::vector<std::byte> buffer(MiB);
    for (std::uint64_t at = start; at < end && !stop.stop_requested(); at += MiB) {
      file.read(at, std::span(buffer).first(std::min(MiB, end - at)));
    }
  };
  parallel_for(starts.size(), threads, read_stretch, poll);
}

}  // namespace

Cache prepare_cache(std::span<const SourceFile> files, Cache wanted, const std::function<void()>& poll) {
  if (wanted == Cache::warm) {
    if (resident_share(files) == 1.0) return Cache::warm;
    read_in(files, poll);
    const auto share = resident_share(files);
    if (!share) return Cache::unknown;
    return *share >= 1 - stray_page_share ? Cache::warm : Cache::partial;
  }
  if (OpenFile(files.front()).is_in_memory()) return Cache::cached;
  constexpr int attempts = 3;  // read-ahead that was still in flight survives the first
  for (int attempt = 0; attempt < attempts; ++attempt) {
    evict(files, poll);
    const auto share = resident_share(files);
    if (!share) return Cache::unknown;
    if (*share <= stray_page_share) return Cache::cold;
  }
  return Cache::cached;
}

bool is_on_streaming_mount(std::span<const SourceFile> files) {
  return !FileTable(files).streaming_mount().empty();
}

bool drops_pages_on_opening(const SourceFile& file) {
  const OpenFile first(file);
  std::byte byte{};
  first.file().read(0, {&byte, 1});
  return OpenFile(file).resident_bytes({0, 1}) == 0;
}

std::string_view explain_cache(Cache state) {
  if (state == Cache::cached) {
    return "Cases marked 'cached' are not cold: the checkpoint could not be evicted, because it lives in "
           "memory (tmpfs) or another process has it mapped. Put it on a disk, or stop that process.";
  }
  if (state == Cache::partial) {
    return "Cases marked 'partial' are not warm: the page cache does not keep the whole checkpoint. Use a "
           "smaller one, or free some memory.";
  }
  return "Cases marked 'unknown' were evicted or read in, but that could not be checked: the kernel shows "
         "which pages are cached only to those who own a file or may write it. Use a copy of your own.";
}

}  // namespace fst::bench
