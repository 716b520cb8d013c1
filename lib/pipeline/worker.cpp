#include "pipeline/worker.hpp"

#include <algorithm>
#include <utility>

#include "pipeline/cutting.hpp"
#include "pipeline/delivery.hpp"
#include "sys/assert.hpp"

namespace fst {
namespace {

class Worker {
 public:
  Worker(const Run& run, SlotPool& pool, Ledger& ledger)
      : run_(run),
        pool_(pool),
        ledger_(ledger),
        chunks_(run.sizes.depth + 1),
        reader_(run.fetcher.make_reader({.threads = run.settings.threads,
                                         .depth = run.sizes.depth,
                                         .feeds_a_bus = run.settings.path == Path::bus,
                                         .skips_bytes = run.layout.skips_bytes()})) {}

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
        for (const auto& queue : task.slot->queues) queue->finish();
        pool_.finish(task);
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
    Slot& slot = *task.slot;
    cut_once(run_, ledger_, slot);
    std::span<const Extent> wanted = slot.wanted;
    if (run_.settings.path == Path::direct) {
      const auto own = std::ranges::equal_range(slot.pieces, task.device, {}, &Piece::device);
      if (own.empty()) return pool_.finish(task);
      wanted = wanted.subspan(own.begin() - slot.pieces.begin(), own.size());
    }
    const auto chunk =
        std::ranges::find(chunks_, Task::Kind::none, [](const Chunk& each) { return each.task.kind; });
    FST_ASSERT(chunk != chunks_.end());
    const Window& window = run_.schedule.windows[slot.window];
    FST_ASSERT(slot.final_place == nullptr || task.range.size() == window.bytes());
    *chunk = {{window.file, task.range, slot.reads_whole ? std::nullopt : std::optional(wanted),
               read_address(run_, slot, task.device, task.range.begin), slot.final_place, task.device},
              task};
    if (reader_->submit(*chunk)) {
      ++in_flight_;
    } else {
      close(*chunk);
    }
  }

  void close(Chunk& chunk) {
    Slot& slot = *chunk.task.slot;
    if (chunk.landed == chunk.final_place) slot.read_in_place = true;
    reader_->show(chunk,
                  [&](const std::byte* data) { ledger_.enter_read(*chunk.task.slot, chunk.range, data); });
    pool_.finish(std::exchange(chunk.task, {}));
  }

  void deliver_window(const Task& task) {
    const Window& window = run_.schedule.windows[task.slot->window];
    cut_once(run_, ledger_, *task.slot);
    bytes_sent_ += deliver(run_, ledger_, *task.slot);
    pool_.finish(task);
    // Last, since unmapping interrupts every other thread, and the slot needn't wait for that.
    if (!window.from_scratch) run_.fetcher.release(window.file, window.range());
  }

  const Run& run_;
  SlotPool& pool_;
  Ledger& ledger_;
  std::vector<Chunk> chunks_;
  unsigned in_flight_ = 0;
  Chunk* arrived_ = nullptr;  ///< read, but not yet summed
  std::uint64_t bytes_sent_ = 0;
  std::unique_ptr<Reader> reader_;  // last, so that it ends before the chunks that it points to
};

}  // namespace

std::uint64_t run_worker(const Run& run, SlotPool& pool, Ledger& ledger, const std::stop_token& stop) {
  return Worker(run, pool, ledger).work(stop);
}

}  // namespace fst
