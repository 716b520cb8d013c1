#include "pipeline/worker.hpp"

#include <algorithm>
#include <cerrno>
#include <optional>
#include <ranges>
#include <utility>

#include "io/mapping.hpp"
#include "pipeline/delivery.hpp"
#include "pipeline/read_sums.hpp"
#include "sys/copy.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

class Worker {
 public:
  explicit Worker(Job& job) : job_(job), chunks_(job.map.depth + 1), delivery_(job) {}

  void run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const bool is_idle = reading_ == 0 && arrived_ == nullptr;
      const Task task = job_.pool.next(reading_ < job_.map.depth, is_idle, stop);
      switch (task.kind) {
        case Task::Kind::read:
          start_read(task);
          close_arrived();
          break;
        case Task::Kind::deliver: deliver(task); break;
        case Task::Kind::retire:
          for (const auto& queue : task.slot->queues) queue->finish();
          job_.pool.finish(task);
          break;
        case Task::Kind::none:
          if (is_idle) return;
          arrived_ != nullptr ? close_arrived() : finish_read(reader_->reap());
          break;
      }
    }
  }

 private:
  struct Chunk {
    Task task;
    std::shared_ptr<OpenFile> file;  ///< null while this entry is unused
    std::vector<Range> unread;       ///< last first
    bool direct = false;
  };

  void deliver(const Task& task) {
    const Window& window = job_.schedule.windows[task.slot->window];
    delivery_.deliver(*task.slot);
    job_.pool.finish(task);
    // Last, since it interrupts every other thread, and the slot needn't wait for that.
    if (!window.from_scratch) job_.files.open(window.file)->release(window.begin, window.end);
  }

  void start_read(const Task& task) {
    Slot& slot = *task.slot;
    Chunk& chunk = *std::ranges::find(chunks_, nullptr, &Chunk::file);
    chunk.task = task;
    chunk.file = job_.files.open(job_.schedule.windows[slot.window].file);
    const Direct wish = job_.settings.direct;
    // Where nothing tells, the page cache is the safer guess: it is never ten times slower.
    const Cached cached = wish == Direct::on ? Cached::no : chunk.file->cached(task.begin, task.end);
    chunk.direct = wish != Direct::off && cached == Cached::no;
    if (chunk.direct && chunk.file->direct_descriptor() < 0) give_up_direct(chunk);
    if (!chunk.direct) delivery_.aim_in_place(slot);
    choose_ranges(chunk);
    if (takes_mapping(*chunk.file, cached)) return copy_from_mapping(chunk);
    if (!reader_) reader_ = job_.settings.make_reader(job_.map.depth);  // a warm load may need none
    go_on(chunk);
    if (goes_on_in_background(chunk)) return;
    while (chunk.file) finish_read(reader_->reap());
  }

  bool takes_mapping(const OpenFile& file, Cached cached) {
    const Mapping mapping = job_.settings.mapping;
    if (mapping == Mapping::never) return false;
    if (mapping == Mapping::always) return true;
    return cached == Cached::yes && file.is_safe_to_map() && guard().is_armed();
  }

  /// Made when first needed, so that a cold load leaves signals alone.
  const MappingGuard& guard() { return guard_ ? *guard_ : guard_.emplace(); }

  /// Without every rank, the rows of a weight that is split by columns are mostly someone else's.
  void choose_ranges(Chunk& chunk) {
    const Window& window = job_.schedule.windows[chunk.task.slot->window];
    const Range whole{chunk.task.begin, chunk.task.end};
    const auto is_checked_whole = [&](std::uint32_t source) {
      return job_.catalog.tensors[source].stored_crc.has_value();
    };
    if (job_.layout.has_all_ranks() ||
        std::ranges::any_of(job_.schedule.sources_of(window), is_checked_whole)) {
      chunk.unread = {whole};
      return;
    }
    cut_pieces(job_.catalog, job_.layout, job_.schedule, window, pieces_);
    needed_ranges(pieces_, whole, chunk.direct ? smallest_gap_skipped : read_alignment, chunk.unread);
    std::ranges::reverse(chunk.unread);
  }

  void copy_from_mapping(Chunk& chunk) {
    const Task& task = chunk.task;
    const bool past_cache = job_.settings.copies_past_cache;
    const auto copy = past_cache ? copy_past_cache : copy_into_cache;
    guard().visit(*chunk.file, [&](const std::byte* file) {
      std::uint64_t bytes = 0;
      for (const auto& [begin, end] : std::views::reverse(chunk.unread)) {
        copy(job_.on_host(*task.slot, begin), file + begin, end - begin);
        bytes += end - begin;
      }
      job_.bytes_read += bytes;
      job_.bytes_read_mapped += bytes;
      sum(task,
          past_cache ? file + task.begin : job_.on_host(*task.slot, task.begin));  // whichever is cached
    });
    close(chunk);
  }

  void go_on(Chunk& chunk) {
    if (!chunk.unread.empty()) return submit(chunk);
    close_arrived();
    arrived_ = &chunk;
    // A disk that finishes its reads in batches would stand idle during the CRC, so the next read goes first.
    if (!goes_on_in_background(chunk)) close_arrived();
  }

  [[nodiscard]] bool goes_on_in_background(const Chunk& chunk) const {
    return chunk.direct && reader_->is_asynchronous();
  }

  void close_arrived() {
    if (Chunk* chunk = std::exchange(arrived_, nullptr)) {
      sum(chunk->task, job_.on_host(*chunk->task.slot, chunk->task.begin));
      close(*chunk);
    }
  }

  void sum(const Task& task, const std::byte* data) {
    if (job_.settings.checksums) sum_what_was_read(job_, task, data, pieces_);
  }

  void close(Chunk& chunk) {
    chunk.file.reset();
    job_.pool.finish(chunk.task);
  }

  void give_up_direct(Chunk& chunk) {
    if (job_.settings.direct == Direct::on) {
      fail(Failure::unavailable, "{}: its file system refuses direct reads (O_DIRECT). Use --direct auto.",
           printable(chunk.file->file().path()));
    }
    chunk.file->note_direct_refused();
    job_.direct_refused = true;
    chunk.direct = false;
  }

  /// Chunks meet on block borders, so a direct read's rounding never touches its neighbour's bytes.
  void submit(Chunk& chunk) {
    const Range& range = chunk.unread.back();
    const int direct_descriptor = chunk.direct ? chunk.file->direct_descriptor() : -1;
    chunk.direct = direct_descriptor >= 0;
    const std::uint64_t alignment = chunk.direct ? read_alignment : 1;
    const std::uint64_t begin = round_down(range.begin, alignment);
    std::byte* into = job_.on_host(*chunk.task.slot, range.begin) - (range.begin - begin);
    reader_->submit({chunk.file.get(),
                     chunk.direct ? direct_descriptor : chunk.file->file().descriptor(),
                     begin,
                     {into, round_up(range.end, alignment) - begin},
                     static_cast<unsigned>(&chunk - chunks_.data())});
    ++reading_;
  }

  void finish_read(const Completion& completion) {
    --reading_;
    Chunk& chunk = chunks_[completion.tag];
    Range& range = chunk.unread.back();
    if (completion.result == -EINVAL && chunk.direct) {
      give_up_direct(chunk);
    } else if (completion.result > 0) {
      job_.bytes_read += completion.result;
      if (chunk.direct) job_.bytes_read_direct += completion.result;
      const std::uint64_t begin = round_down(range.begin, chunk.direct ? read_alignment : 1);
      range.begin = std::max(range.begin, begin + completion.result);
      if (completion.result % read_alignment != 0) chunk.direct = false;  // the rest would be unaligned
    } else if (completion.result != -EINTR && completion.result != -EAGAIN) {
      fail_read(chunk.file->file().path(), range.begin, static_cast<int>(-completion.result));
    }
    if (range.begin >= range.end) chunk.unread.pop_back();
    go_on(chunk);
  }

  Job& job_;
  std::vector<Chunk> chunks_;
  std::size_t reading_ = 0;
  Chunk* arrived_ = nullptr;  ///< read, but not yet summed
  std::vector<Piece> pieces_;
  Delivery delivery_;
  std::optional<MappingGuard> guard_;
  std::unique_ptr<Reader> reader_;  // last, so that it drains before the chunks' files close
};

}  // namespace

void run_worker(Job& job, const std::stop_token& stop) { Worker(job).run(stop); }

}  // namespace fst
