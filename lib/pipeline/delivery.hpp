// From a slot that has been read to the tensors on each device.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "pipeline/job.hpp"
#include "schedule/pieces.hpp"

namespace fst {

class Delivery {
 public:
  explicit Delivery(Job& job) : job_(job), inspection_(job) {}

  /// Points the slot at the tensors' own memory, if its window can be read straight there.
  void aim_in_place(Slot& slot);

  /// Queues the window's work. The slot's memory is in use until its queues have finished.
  void deliver(Slot& slot);

 private:
  using Pieces = std::span<Piece>;

  [[nodiscard]] const Window& window() const { return job_.schedule.windows[slot_->window]; }
  [[nodiscard]] std::byte* lane(unsigned device) const;
  [[nodiscard]] bool is_one_run(Pieces pieces) const;

  void pin(Slot& slot);
  void cut(Slot& slot);
  void stage(Pieces pieces);
  void gather(Pieces pieces, std::uint64_t bytes);
  void send(unsigned device, const std::byte* host, std::uint64_t bytes);
  void read_with_gds(Pieces pieces, std::uint64_t begin, std::uint64_t end);
  void stream(Pieces pieces);
  void run(Pieces pieces);
  void hand_to_sink(const Piece& piece);

  Job& job_;
  Inspection inspection_;
  std::vector<Piece> pieces_;
  std::vector<Op> ops_;
  Slot* slot_ = nullptr;
  std::uint64_t packed_bytes_ = 0;
  std::shared_ptr<void> gds_handle_;
};

}  // namespace fst
