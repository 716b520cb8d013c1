// One thread's pool of slots. A slot is free, reading, parked until earlier steps are complete, or copying.
#include "pipeline/worker.hpp"

#include <algorithm>
#include <cerrno>
#include <deque>

#include "backends/host/host_backend.hpp"
#include "pipeline/delivery.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

class Worker {
 public:
  Worker(Job& job, unsigned index, WorkerKit& kit)
      : job_(job),
        kit_(kit),
        slots_(job.map.depth),
        delivery_(job, index, kit.queues, slot_memory(job.map.depth)) {
    for (unsigned i = 0; i < slots_.size(); ++i) {
      slots_[i].fence = i;
      slots_[i].pack = slot_memory(i) + job.map.slot_bytes;
      free_.push_back(&slots_[slots_.size() - 1 - i]);
    }
    if (job.settings.gds == nullptr) reader_ = job.settings.make_reader(job.map.depth);
  }

  void run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      deliver_parked();
      const bool can_start = steps_remain_ && (!free_.empty() || !copying_.empty());
      if (can_start && start_step()) continue;  // the disk works on it meanwhile, so give it more
      if (reading_ > 0) {
        finish_read(reader_->reap());
      } else if (!can_start) {
        while (!copying_.empty()) retire_oldest();
        if (parked_.empty()) return;
        job_.watermark.wait_for(
            step_of(**std::ranges::min_element(parked_, {}, [&](Slot* slot) { return step_of(*slot).after; }))
                .after,
            stop);
      }
    }
  }

 private:
  [[nodiscard]] std::byte* slot_memory(unsigned i) const {
    return kit_.memory.get() + (i * (job_.map.slot_bytes + job_.map.pack_bytes));
  }
  [[nodiscard]] const Step& step_of(const Slot& slot) const { return job_.schedule.steps[slot.step]; }

  /// Gives whether it began a read that goes on in the background.
  bool start_step() {
    // Others may be waiting to hear of finished steps, so with dependencies few are left unretired.
    while (free_.empty() || (job_.schedule.has_dependencies && copying_.size() > 1)) retire_oldest();
    Slot& slot = *free_.back();
    slot.step = job_.next_step++;
    steps_remain_ = slot.step < job_.schedule.steps.size();
    if (!steps_remain_) return false;
    free_.pop_back();
    const Step& step = step_of(slot);
    cut_pieces(job_.catalog, job_.layout, job_.schedule, step, slot.pieces);
    slot.data = nullptr;
    slot.file = step.from_hold ? nullptr : job_.files.open(step.file);
    if (step.from_hold || !reader_) {
      parked_.push_back(&slot);
      return false;
    }

    const Direct wish = job_.settings.direct;
    slot.direct =
        wish == Direct::on || (wish == Direct::automatic && slot.file->looks_cold(step.begin, step.end));
    if (slot.direct && slot.file->direct_descriptor() < 0) give_up_direct(slot);
    slot.data = slot.direct ? nullptr : delivery_.place_to_read_into(slot);
    if (slot.data == nullptr) slot.data = slot_memory(slot.fence) + (step.begin % read_alignment);
    slot.read_up_to = step.begin;
    submit(slot);
    return slot.direct && reader_->is_asynchronous();
  }

  void give_up_direct(Slot& slot) {
    if (job_.settings.direct == Direct::on) {
      fail(Failure::unavailable, "{}: its file system refuses direct reads (O_DIRECT). Use --direct auto.",
           printable(slot.file->file().path()));
    }
    slot.file->note_direct_refused();
    job_.direct_refused = true;
    slot.direct = false;
  }

  void submit(Slot& slot) {
    const Step& step = step_of(slot);
    const int direct_descriptor = slot.direct ? slot.file->direct_descriptor() : -1;
    slot.direct = direct_descriptor >= 0;
    const std::uint64_t alignment = slot.direct ? read_alignment : 1;
    const std::uint64_t begin = round_down(slot.read_up_to, alignment);
    std::byte* into = slot.data + (slot.read_up_to - step.begin) - (slot.read_up_to - begin);
    reader_->submit({slot.file.get(),
                     slot.direct ? direct_descriptor : slot.file->file().descriptor(),
                     begin,
                     {into, round_up(step.end, alignment) - begin},
                     slot.fence});
    ++reading_;
  }

  void finish_read(const Completion& completion) {
    --reading_;
    Slot& slot = slots_[completion.tag];
    if (completion.result == -EINVAL && slot.direct) {
      give_up_direct(slot);
    } else if (completion.result > 0) {
      job_.bytes_read += completion.result;
      if (slot.direct) job_.bytes_read_direct += completion.result;
      const std::uint64_t begin = round_down(slot.read_up_to, slot.direct ? read_alignment : 1);
      slot.read_up_to = std::max(slot.read_up_to, begin + completion.result);
      if (completion.result % read_alignment != 0) slot.direct = false;  // the rest would be unaligned
    } else if (completion.result != -EINTR && completion.result != -EAGAIN) {
      fail_read(slot.file->file().path(), slot.read_up_to, static_cast<int>(-completion.result));
    }
    if (slot.read_up_to < step_of(slot).end) {
      submit(slot);
    } else {
      parked_.push_back(&slot);
    }
  }

  void deliver_parked() {
    std::erase_if(parked_, [&](Slot* slot) {
      if (step_of(*slot).after > job_.watermark.level()) return false;
      delivery_.deliver(*slot);
      copying_.push_back(slot);
      return true;
    });
    // The host has finished by now, and its slot is best used again while it is in the cache.
    while (job_.on_host() && !copying_.empty()) retire_oldest();
  }

  void retire_oldest() {
    Slot& slot = *copying_.front();
    copying_.pop_front();
    delivery_.wait_for(slot);
    if (!step_of(slot).from_hold) job_.bytes_done += step_of(slot).bytes();
    job_.watermark.complete(slot.step);
    slot.file.reset();
    free_.push_back(&slot);
  }

  Job& job_;
  WorkerKit& kit_;
  std::vector<Slot> slots_;
  std::vector<Slot*> free_;
  std::vector<Slot*> parked_;
  std::deque<Slot*> copying_;
  unsigned reading_ = 0;
  bool steps_remain_ = true;
  Delivery delivery_;
  std::unique_ptr<Reader> reader_;  // last, so that it drains before the slots' files close
};

void equip(const Job& job, WorkerKit& kit) {
  const std::uint64_t bytes = job.map.worker_host_bytes();
  if (kit.memory_bytes < bytes) {
    kit = {};
    kit.memory = map_host_memory(bytes);
    if (!job.on_host()) {
      // Touched here, in parallel and on this thread's NUMA node, rather than under the driver's lock.
      for (std::uint64_t at = 0; at < bytes; at += read_alignment) kit.memory.get()[at] = std::byte{0};
      kit.pinned = job.devices.front()->pin({kit.memory.get(), bytes});
    }
    kit.memory_bytes = bytes;
  }
  while (kit.queues.size() < job.devices.size())
    kit.queues.push_back(job.devices[kit.queues.size()]->make_queue());
}

}  // namespace

void run_worker(Job& job, unsigned index, WorkerKit& kit, const std::stop_token& stop) {
  // A node with too few CPUs for its share of the threads would cost more than remote memory does.
  const auto near = cpus_near(job.devices[index % job.devices.size()]->info().pci_address);
  if (near.size() * job.devices.size() >= job.map.threads) run_on(near);
  try {
    equip(job, kit);
    Worker(job, index, kit).run(stop);
  } catch (...) {
    kit.queues.clear();
    throw;
  }
  if (stop.stop_requested()) kit.queues.clear();
}

}  // namespace fst
