#include "pipeline/worker.hpp"

#include <algorithm>
#include <utility>

#include "pipeline/cutting.hpp"
#include "pipeline/delivery.hpp"
#include "pipeline/gathering.hpp"
#include "sys/assert.hpp"

namespace fst {
namespace {

class Worker {
 public:
  Worker(const Run& run, SlotPool& pool, Ledger& ledger, unsigned thread)
      : run_(run),
        pool_(pool),
        ledger_(ledger),
        read_buffers_(run.read_buffers + (thread * run.sizes.read_buffer_bytes)),
        chunks_(run.sizes.depth + 1),
        reader_(run.fetcher.make_reader({.threads = run.settings.threads,
                                         .depth = run.sizes.depth,
                                         .feeds_a_bus = run.settings.path == Path::bus,
                                         .skips_bytes = run.layout.skips_bytes(),
                                         .only_looks = run.gathers()})) {}

  std::uint64_t work(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const bool is_idle = in_flight_ == 0 && arrived_ == nullptr;
      const Task task = pool_.next(in_flight_ < run_.sizes.depth, is_idle, stop);
      if (task.kind == Task::Kind::read) {
        read(task);
        // Only now, since a disk that finishes its reads in batches would stand idle during the CRC.
        if (arrived_ != nullptr) close(*std::exchange(arrived_, nullptr));
      } else if (task.kind == Task::Kind::deliver) {
        deliver_window(task);
      } else if (task.kind == Task::Kind::retire) {
        retire(task);
      } else if (arrived_ != nullptr) {
        close(*std::exchange(arrived_, nullptr));
      } else if (in_flight_ > 0) {
        arrived_ = &static_cast<Chunk&>(reader_->reap());
        --in_flight_;
      } else {
        break;
      }
    }
    return bytes_sent_;
  }

 private:
  struct Chunk : Read {
    Task task;  ///< of no kind while this entry is unused
  };

  void read(const Task& task) {
    OpenWindow& open = *task.window;
    cut_once(run_, ledger_, open);
    std::span<const Extent> wanted = open.wanted;
    if (run_.settings.path == Path::direct) {
      const std::span<const Piece> own = open.portions[task.device].pieces;
      if (own.empty()) return pool_.finish(task);
      wanted = wanted.subspan(own.data() - open.pieces.data(), own.size());
    }
    const auto chunk =
        std::ranges::find(chunks_, Task::Kind::none, [](const Chunk& each) { return each.task.kind; });
    FST_ASSERT(chunk != chunks_.end());
    const Window& window = run_.schedule.windows[open.index];
    FST_ASSERT(open.final_place == nullptr || task.range.size() == window.bytes());
    std::byte* buffer = run_.gathers()
                            ? read_buffers_ + ((chunk - chunks_.begin()) * run_.sizes.chunk_bytes) +
                                  (task.range.begin % read_alignment)
                            : read_address(run_, open, task.device, task.range.begin);
    *chunk = {{window.file, task.range, open.reads_whole ? std::nullopt : std::optional(wanted), buffer,
               open.final_place, task.device},
              task};
    if (reader_->submit(*chunk)) {
      ++in_flight_;
    } else {
      close(*chunk);
    }
  }

  void close(Chunk& chunk) {
    OpenWindow& open = *chunk.task.window;
    if (chunk.landed == chunk.final_place) open.read_in_place = true;
    reader_->show(chunk, [&](const std::byte* data) {
      // The sum is of the file's bytes and not of the gathered ones, so that it checks the gathering too.
      gather(open, chunk.range, data);
      ledger_.enter_read(open, chunk.range, data);
    });
    pool_.finish(std::exchange(chunk.task, {}));
  }

  void deliver_window(const Task& task) {
    const Window& window = run_.schedule.windows[task.window->index];
    cut_once(run_, ledger_, *task.window);
    bytes_sent_ += deliver(run_, ledger_, *task.window);
    pool_.finish(task);
    // Last, since unmapping interrupts every other thread, and the slots needn't wait for that.
    if (!window.from_scratch) run_.fetcher.release(window.file, window.range());
  }

  void retire(const Task& task) {
    for (const Portion& portion : task.window->portions) {
      if (!portion.pieces.empty()) portion.slot->queue->finish();
    }
    pool_.finish(task);
  }

  const Run& run_;
  SlotPool& pool_;
  Ledger& ledger_;
  std::byte* read_buffers_;  ///< one for each of the chunks
  std::vector<Chunk> chunks_;
  unsigned in_flight_ = 0;
  Chunk* arrived_ = nullptr;  ///< read, but not yet summed
  std::uint64_t bytes_sent_ = 0;
  std::unique_ptr<Reader> reader_;  // last, so that it ends before the chunks that it points to
};

}  // namespace

std::uint64_t run_worker(const Run& run, SlotPool& pool, Ledger& ledger, unsigned thread,
                         const std::stop_token& stop) {
  return Worker(run, pool, ledger, thread).work(stop);
}

}  // namespace fst
