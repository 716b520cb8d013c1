#include "bench/ceilings.hpp"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <deque>

#include "backends/host/host_backend.hpp"
#include "bench/page_cache.hpp"
#include "devices/devices.hpp"
#include "io/block_queue.hpp"
#include "io/mapping.hpp"
#include "remote/blocks.hpp"
#include "sys/copy.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/numbers.hpp"
#include "sys/parallel.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst::bench {
namespace {

/// The bytes that `work` moves in all processes, over the time of the slowest, in GB/s.
double joint_rate(const ProcessGroup& group, unsigned processes, const std::function<std::uint64_t()>& work) {
  group.barrier();
  const auto messages = group.gather(processes, [&] {
    const Stopwatch clock;
    const std::uint64_t bytes = work();
    return fmt::format("{} {:.0f}", bytes, clock.seconds() * 1e9);
  });
  std::uint64_t bytes = 0;
  std::uint64_t nanoseconds = 1;
  for (const std::string& message : messages) {
    const auto fields = split(message, ' ');
    bytes += parse_unsigned(fields[0]).value();
    nanoseconds = std::max(nanoseconds, parse_unsigned(fields[1]).value());
  }
  return static_cast<double>(bytes) / static_cast<double>(nanoseconds);
}

struct ReadPattern {
  Io io = Io::pread;
  unsigned threads = 1;
  unsigned depth = 1;
  std::uint64_t block_bytes = MiB;
};

/// What a streaming mount is good at.
constexpr ReadPattern as_cat_does{Io::pread, 1, 1, MiB};

/// Reads round and round a checkpoint's largest files. Each trial goes on where the last one stopped, so that
/// it gains nothing from a cache below the kernel's.
class ReadProbe {
 public:
  static constexpr std::uint64_t largest_block = 8 * MiB;

  /// Of the `sharers` processes on this host, this one is number `place`.
  ReadProbe(std::span<const SourceFile> sources, bool direct, std::size_t place, std::size_t sharers)
      : direct_(direct) {
    constexpr std::size_t most_files = 32;
    std::vector<SourceFile> largest(sources.begin(), sources.end());
    std::ranges::stable_sort(largest, std::greater(),
                             [](const SourceFile& file) { return file.identity.size; });
    largest.resize(std::min(largest.size(), most_files));
    // For the page cache: far more than a processor's cache, yet sure to stay in memory.
    const std::uint64_t window = direct ? UINT64_MAX : std::min(4 * GiB, (available_memory() / 4) + 1);
    for (const SourceFile& source : largest) {
      OpenFile& file = files_.emplace_back(source);
      if (file.in_order() != nullptr) posix_fadvise(file.file().descriptor(), 0, 0, POSIX_FADV_SEQUENTIAL);
      if (direct && file.is_in_memory()) {
        fail(Failure::unavailable, "the checkpoint lives in memory");
      }
      if (direct && file.direct_descriptor() < 0)
        fail(Failure::unavailable, "the file system refuses O_DIRECT");
      for (std::uint64_t at = 0; at < file.size() && bytes_ < window; at += largest_block) {
        stretches_.push_back({&file, at});
        bytes_ += std::min(largest_block, file.size() - at);
      }
    }
    position_ = stretches_.size() * place / sharers * largest_block;
  }

  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

  [[nodiscard]] bool may_map() const { return std::ranges::all_of(files_, &OpenFile::is_safe_to_map); }

  /// Allocates and touches the buffers, which is not to be timed.
  void prepare(const ReadPattern& pattern) {
    pattern_ = pattern;
    buffers_.assign(pattern.threads, nullptr);
    parallel_for(pattern.threads, pattern.threads, [&](std::size_t i, const std::stop_token&) {
      buffers_[i] = map_host_memory(pattern.depth * pattern.block_bytes);
      std::memset(buffers_[i].get(), 1, pattern.depth * pattern.block_bytes);
    });
    position_ = round_up(position_, largest_block);
  }

  /// Starts reads until either limit is reached, and gives the bytes read.
  std::uint64_t read(double seconds, std::uint64_t bytes, const std::function<void()>& poll) {
    const Stopwatch clock;
    std::atomic<std::uint64_t> done = 0;
    const auto may_start = [&](const std::stop_token& stop) {
      return done < bytes && clock.seconds() < seconds && !stop.stop_requested();
    };
    const auto copy_on_thread = [&](std::size_t i, const std::stop_token& stop) {
      const MappingGuard guard;
      while (may_start(stop)) done += copy(guard, next_read(buffers_[i].get(), 0));
    };
    const auto read_on_thread = [&](std::size_t i, const std::stop_token& stop) {
      if (pattern_.io == Io::mmap) return copy_on_thread(i, stop);
      const auto reader = make_block_queue(pattern_.io, pattern_.depth);
      std::vector<BlockRead> reads(pattern_.depth);
      const auto start = [&](unsigned tag) {
        if (!may_start(stop)) return false;
        reads[tag] = next_read(buffers_[i].get(), tag);
        reader->submit(reads[tag]);
        return true;
      };
      unsigned in_flight = 0;
      while (in_flight < pattern_.depth && start(in_flight)) ++in_flight;
      while (in_flight > 0) {
        const auto [tag, result] = reader->reap();
        if (result < 0 && result != -EINTR && result != -EAGAIN) {
          fail_read(reads[tag].file->file().path(), reads[tag].offset, static_cast<int>(-result));
        }
        done += std::max<std::int64_t>(result, 0);
        if (!start(tag)) --in_flight;
      }
    };
    parallel_for(pattern_.threads, pattern_.threads, read_on_thread, poll);
    return done;
  }

 private:
  struct Stretch {
    OpenFile* file;
    std::uint64_t offset;
  };

  /// As a load copies cached bytes.
  [[nodiscard]] std::uint64_t copy(const MappingGuard& guard, const BlockRead& read) const {
    const auto copy_bytes = pattern_.threads <= most_threads_past_cache ? copy_past_cache : copy_into_cache;
    const std::uint64_t bytes = std::min(read.into.size(), read.file->size() - read.offset);
    guard.visit(*read.file,
                [&](const std::byte* file) { copy_bytes(read.into.data(), file + read.offset, bytes); });
    read.file->release(read.offset, read.offset + bytes);
    return bytes;
  }

  BlockRead next_read(std::byte* buffer, unsigned tag) {
    const std::uint64_t block = pattern_.block_bytes;
    while (true) {
      const std::uint64_t position = position_.fetch_add(block);
      const auto [file, start] = stretches_[position / largest_block % stretches_.size()];
      const std::uint64_t offset = start + (position % largest_block);
      if (offset >= file->size()) continue;
      const int descriptor = direct_ ? file->direct_descriptor() : file->file().descriptor();
      return {file, descriptor, offset, {buffer + (tag * block), block}, tag};
    }
  }

  bool direct_;
  std::deque<OpenFile> files_;
  std::vector<Stretch> stretches_;
  std::uint64_t bytes_ = 0;
  std::atomic<std::uint64_t> position_ = 0;
  ReadPattern pattern_;
  std::vector<std::shared_ptr<std::byte>> buffers_;
};

/// Equally many in every process. Those that share a host share the threads and the reads in flight.
std::vector<ReadPattern> patterns_to_try(Resource resource, unsigned sharers) {
  const auto part = [&](unsigned whole) { return static_cast<unsigned>(divide_up(whole, sharers)); };
  if (resource == Resource::page_cache) {
    const unsigned cpus = std::min(usable_cpus(), 128U);
    return {{Io::pread, cpus, 1, 256 * KiB},
            {Io::pread, part(cpus), 1, 256 * KiB},
            {Io::pread, cpus, 1, 2 * MiB},
            {Io::mmap, part(cpus), 1, ReadProbe::largest_block}};
  }
  std::vector<ReadPattern> patterns = {{Io::uring, 1, part(32), MiB},
                                       {Io::uring, part(4), 32, 256 * KiB},
                                       {Io::uring, part(4), 4, ReadProbe::largest_block},
                                       {Io::uring, part(16), 4, 2 * MiB},
                                       {Io::pread, part(16), 1, MiB}};
  if (why_no_uring().empty()) return patterns;
  for (ReadPattern& pattern : patterns) {
    pattern = {Io::pread, std::min(pattern.threads * pattern.depth, 64U), 1, pattern.block_bytes};
  }
  return patterns;
}

/// Reads round and round a remote checkpoint, in ranges of the size that a load asks for.
class RequestProbe {
 public:
  static constexpr std::uint64_t request_bytes = remote_block_bytes;

  /// Of `processes`, this one is number `place`, and reads its own part of the ranges.
  RequestProbe(const Catalog& catalog, unsigned place, unsigned processes) : source_(*catalog.source) {
    for (const SourceFile& file : catalog.files) {
      for (std::uint64_t at = file.data_offset; at < file.identity.size; at += request_bytes)
        requests_.push_back({&file, {at, std::min(at + request_bytes, file.identity.size)}});
    }
    next_ = requests_.size() * place / processes;
    most_in_a_trial_ = divide_up(requests_.size(), processes);
  }

  /// Allocates and touches a buffer for each request in flight, which is not to be timed.
  void prepare(unsigned in_flight) {
    const unsigned threads = within_descriptors(in_flight, descriptors_a_request);
    buffers_.resize(std::min<std::size_t>(threads, most_in_a_trial_), std::vector<std::byte>(request_bytes));
  }

  [[nodiscard]] std::size_t in_flight() const { return buffers_.size(); }

  /// Starts requests for so long, but for no more than the checkpoint holds, and gives the bytes read.
  std::uint64_t read(double seconds, const std::function<void()>& poll) {
    const Stopwatch clock;
    std::atomic<std::size_t> started = 0;
    std::atomic<std::uint64_t> done = 0;
    const auto read_on_thread = [&](std::size_t i, const std::stop_token& stop) {
      while (clock.seconds() < seconds && !stop.stop_requested() && started++ < most_in_a_trial_) {
        const auto [file, range] = requests_[next_++ % requests_.size()];
        source_.reopen(*file)->read(range.begin, std::span(buffers_[i]).first(range.size()));
        done += range.size();
      }
    };
    parallel_for(buffers_.size(), buffers_.size(), read_on_thread, poll);
    return done;
  }

 private:
  const Source& source_;
  std::vector<std::pair<const SourceFile*, Range>> requests_;
  std::atomic<std::size_t> next_ = 0;
  std::size_t most_in_a_trial_ = 0;
  std::vector<std::vector<std::byte>> buffers_;
};

/// One device's pinned source and its target. The members are freed in the reverse of this order.
struct BusLane {
  static constexpr std::uint64_t copy_bytes = 128 * MiB;
  static constexpr unsigned copies_a_wait = 2;  ///< enough that the pause between waits is below 1%

  std::shared_ptr<std::byte> source;
  std::shared_ptr<void> pinned;
  std::shared_ptr<std::byte> target;
  std::unique_ptr<Queue> queue;

  void equip(Device& device) {
    source = map_host_memory(copy_bytes);
    std::memset(source.get(), 0xa5, copy_bytes);
    pinned = device.pin({source.get(), copy_bytes});
    target = device.allocate(copy_bytes);
    queue = device.make_queue();
  }

  [[nodiscard]] std::uint64_t copy_for(double seconds) const {
    const Stopwatch clock;
    unsigned copies = 0;
    for (; copies == 0 || clock.seconds() < seconds; copies += copies_a_wait) {
      for (unsigned i = 0; i < copies_a_wait; ++i) queue->upload(target.get(), source.get(), copy_bytes);
      queue->finish();
    }
    return copies * copy_bytes;
  }
};

}  // namespace

Ceiling measure_reads(const ProcessGroup& group, unsigned processes, Resource resource,
                      std::span<const SourceFile> files) try {
  const bool direct = resource == Resource::storage;
  const auto sharers = group.neighbours(processes);
  const auto count = static_cast<unsigned>(std::max<std::size_t>(sharers.size(), 1));
  auto patterns = patterns_to_try(resource, count);
  std::optional<ReadProbe> probe;
  group.together(processes, [&] {
    probe.emplace(files, direct, std::ranges::find(sharers, group.rank()) - sharers.begin(), count);
    if (direct) return;
    if (!probe->may_map()) patterns.back().io = Io::pread;
    probe->prepare(is_on_streaming_mount(files) ? as_cat_does : patterns.front());
    probe->read(INFINITY, probe->bytes(), group.poll());  // into the cache
  });

  const auto rate_of = [&](const ReadPattern& pattern, double seconds) {
    group.together(processes, [&] { probe->prepare(pattern); });
    return joint_rate(group, processes, [&] {
      // A small checkpoint needs no long trial.
      return probe->read(seconds, probe->bytes() * (direct ? 4 : 32) / count, group.poll());
    });
  };
  // Short trials pick the pattern. The figure is from longer ones, which a burst flatters less.
  const double trial_seconds = direct ? 0.3 : 0.1;
  std::vector<double> rates;
  rates.reserve(patterns.size());
  for (const ReadPattern& pattern : patterns) rates.push_back(rate_of(pattern, trial_seconds));
  const ReadPattern& best = patterns[std::ranges::max_element(rates) - rates.begin()];
  const double first = rate_of(best, 3 * trial_seconds);
  const double rate = std::max(first, rate_of(best, 3 * trial_seconds));
  return {
      resource, processes, 0, rate,
      fmt::format("{}{}, {}{}, {} reads", direct ? "O_DIRECT, " : "", name_of(best.io),
                  format_count(best.threads, "thread"),
                  best.depth > 1 ? fmt::format(" {} deep", best.depth) : "", spell_size(best.block_bytes))};
} catch (const GroupError& error) {
  return {resource, processes, 0, std::nullopt, error.what()};
}

Ceiling measure_streaming_mount(const ProcessGroup& group, unsigned processes,
                                std::span<const SourceFile> files) try {
  constexpr double trial_seconds = 2;
  constexpr int trials = 2;
  double best = 0;
  for (int trial = 0; trial < trials; ++trial) {
    std::optional<ReadProbe> probe;
    group.together(processes, [&] {
      if (group.rank() != group.host_leader()) return;
      prepare_cache(files, Cache::cold, group.poll());
      probe.emplace(files, false, 0, 1).prepare(as_cat_does);
    });
    best = std::max(best, joint_rate(group, processes, [&] {
                      return probe ? probe->read(trial_seconds, probe->bytes(), group.poll()) : 0;
                    }));
  }
  return {Resource::storage, processes, 0, best, "one stream of reads in order, as cat makes"};
} catch (const GroupError& error) {
  return {Resource::storage, processes, 0, std::nullopt, error.what()};
}

Ceiling measure_requests(const ProcessGroup& group, unsigned processes, const Catalog& catalog) try {
  const auto sharers = std::max<std::size_t>(group.neighbours(processes).size(), 1);
  RequestProbe probe(catalog, group.rank(), processes);
  const auto rate_of = [&](unsigned in_flight, double seconds) {
    group.together(processes, [&] { probe.prepare(divide_up(in_flight, sharers)); });
    return joint_rate(group, processes, [&] { return probe.read(seconds, group.poll()); });
  };
  // Short trials pick the number of requests. A slow link would take long over many, and gain nothing.
  constexpr double most_seconds_a_trial = 10;
  unsigned best = 0;
  double best_rate = 0;
  for (const unsigned in_flight : {8U, 32U, 128U}) {
    const double gigabytes = static_cast<double>(in_flight * RequestProbe::request_bytes) / 1e9;
    if (best != 0 && gigabytes > best_rate * most_seconds_a_trial) break;
    if (const double rate = rate_of(in_flight, 1); rate > best_rate) {
      best = in_flight;
      best_rate = rate;
    }
  }
  if (best == 0) return {Resource::storage, processes, 0, std::nullopt, "the checkpoint has no data"};
  const double first = rate_of(best, 3);
  const double rate = std::max(first, rate_of(best, 3));
  return {Resource::storage, processes, 0, rate,
          fmt::format("ranged requests of {}, {} at once", spell_size(RequestProbe::request_bytes),
                      probe.in_flight())};
} catch (const GroupError& error) {
  return {Resource::storage, processes, 0, std::nullopt, error.what()};
}

Ceiling measure_bus(const ProcessGroup& group, unsigned processes, const std::vector<DeviceInfo>& devices) {
  constexpr double trial_seconds = 0.15;
  constexpr int trials = 4;  // the first also wakes the link
  Ceiling ceiling{Resource::bus, processes, static_cast<unsigned>(devices.size())};
  std::vector<BusLane> lanes(devices.size());
  const auto on_each_lane = [&](const std::function<void(std::size_t)>& work) {
    const auto near_its_device = [&](std::size_t i, const std::stop_token&) {
      run_on(cpus_near(devices[i].pci_address));
      work(i);
    };
    // With a poll even one lane gets a thread of its own, so the caller's affinity stays as it is.
    parallel_for(lanes.size(), lanes.size(), near_its_device, group.poll());
  };
  try {
    group.together(processes, [&] {
      const auto opened = open_devices(devices);
      on_each_lane([&](std::size_t i) { lanes[i].equip(*opened[i]); });
    });
    double best = 0;
    for (int trial = 0; trial < trials; ++trial) {
      best = std::max(best, joint_rate(group, processes, [&] {
                        std::atomic<std::uint64_t> bytes = 0;
                        on_each_lane([&](std::size_t i) { bytes += lanes[i].copy_for(trial_seconds); });
                        return bytes.load();
                      }));
    }
    ceiling.gb_per_s = best;
    ceiling.how = fmt::format("pinned {} copies", spell_size(BusLane::copy_bytes));
  } catch (const GroupError& error) {
    ceiling.how = error.what();
  }
  return ceiling;
}

}  // namespace fst::bench
