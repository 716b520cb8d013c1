#include "pipeline/worker.hpp"

#include <algorithm>
#include <cerrno>

#include "pipeline/delivery.hpp"
#include "pipeline/read_sums.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

class Worker {
 public:
  explicit Worker(Job& job) : job_(job), chunks_(job.map.depth), delivery_(job) {
    if (job.settings.gds == nullptr) reader_ = job.settings.make_reader(job.map.depth);
  }

  void run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const Task task = job_.pool.next(reading_ < chunks_.size(), reading_ == 0, stop);
      switch (task.kind) {
        case Task::Kind::read: start_read(task); continue;
        case Task::Kind::deliver: deliver(*task.slot); break;
        case Task::Kind::retire:
          for (const auto& queue : task.slot->queues) queue->finish();
          break;
        case Task::Kind::none:
          if (reading_ == 0) return;
          finish_read(reader_->reap());
          continue;
      }
      job_.pool.finish(task);
    }
  }

 private:
  struct Chunk {
    Task task;
    std::shared_ptr<OpenFile> file;  ///< null while this entry is unused
    std::vector<Range> unread;       ///< last first

    bool direct = false;
  };

  void deliver(Slot& slot) {
    delivery_.deliver(slot);
    const Step& step = job_.schedule.steps[slot.step];
    if (!step.from_hold) job_.files.open(step.file)->release(step.begin, step.end);
  }

  void start_read(const Task& task) {
    Slot& slot = *task.slot;
    Chunk& chunk = *std::ranges::find(chunks_, nullptr, &Chunk::file);
    chunk.task = task;
    chunk.file = job_.files.open(job_.schedule.steps[slot.step].file);
    const Direct wish = job_.settings.direct;
    chunk.direct =
        wish == Direct::on || (wish == Direct::automatic && chunk.file->looks_cold(task.begin, task.end));
    if (chunk.direct && chunk.file->direct_descriptor() < 0) give_up_direct(chunk);
    if (!chunk.direct) delivery_.aim_in_place(slot);
    choose_ranges(chunk);
    go_on(chunk);
    // A direct read goes on in the background, so that the disk can be given more.
    if (chunk.direct && reader_->is_asynchronous()) return;
    while (chunk.file) finish_read(reader_->reap());
  }

  /// Without every rank, the rows of a weight that is split by columns are mostly someone else's.
  void choose_ranges(Chunk& chunk) {
    const Step& step = job_.schedule.steps[chunk.task.slot->step];
    const Range whole{chunk.task.begin, chunk.task.end};
    const auto is_checked_whole = [&](std::uint32_t source) {
      return job_.catalog.tensors[source].stored_crc.has_value();
    };
    if (job_.layout.ranks.size() == job_.layout.tp ||
        std::ranges::any_of(job_.schedule.sources_of(step), is_checked_whole)) {
      chunk.unread = {whole};
      return;
    }
    cut_pieces(job_.catalog, job_.layout, job_.schedule, step, pieces_);
    needed_ranges(pieces_, whole, chunk.direct ? smallest_gap_skipped : read_alignment, chunk.unread);
    std::ranges::reverse(chunk.unread);
  }

  void go_on(Chunk& chunk) {
    if (!chunk.unread.empty()) return submit(chunk);
    if (job_.settings.checksums) sum_what_was_read(job_, chunk.task, pieces_);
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
  std::vector<Piece> pieces_;
  Delivery delivery_;
  std::unique_ptr<Reader> reader_;  // last, so that it drains before the chunks' files close
};

}  // namespace

void run_worker(Job& job, unsigned index, const std::stop_token& stop) {
  // Slots are first touched by these threads, so they land on the same node. A node with too few of this
  // process's CPUs would cost more than remote memory does.
  const auto near = cpus_near(job.devices[index % job.devices.size()]->info().pci_address);
  if (2 * near.size() * job.devices.size() >= job.map.threads) run_on(near);
  Worker worker(job);
  job.slot_memory.prepare(index, job.map.threads, stop);
  worker.run(stop);
}

}  // namespace fst
