// From a slot that has been read to the tensors on each device.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "pipeline/job.hpp"
#include "schedule/pieces.hpp"

namespace fst {

struct Slot {
  unsigned fence = 0;  ///< its index in the worker, and its fence in each queue
  std::byte* pack = nullptr;

  std::uint32_t step = 0;
  std::vector<Piece> pieces;
  std::shared_ptr<OpenFile> file;
  std::byte* data = nullptr;  ///< where the step's first byte is on the host; null if it never is
  std::uint64_t read_up_to = 0;
  bool direct = false;
  std::uint64_t busy_devices = 0;  ///< a bit for each whose fence was marked
};

class Delivery {
 public:
  Delivery(Job& job, unsigned worker, const std::vector<std::unique_ptr<Queue>>& queues, std::byte* download);

  /// The step's final place if it can be read straight there, else null.
  [[nodiscard]] std::byte* place_to_read_into(const Slot& slot) const;

  /// Queues the step's work. The slot's memory is in use until wait_for returns.
  void deliver(Slot& slot);
  void wait_for(const Slot& slot);

 private:
  using Pieces = std::span<Piece>;

  [[nodiscard]] const std::byte* on_host(std::uint64_t file_offset) const;
  [[nodiscard]] std::byte* lane(unsigned device) const;
  [[nodiscard]] bool is_predicted(const Piece& piece) const;

  void sum_what_was_read();
  void bind_targets(Pieces pieces) const;
  bool upload_in_place(Pieces pieces);
  void stage(Pieces pieces);
  void gather(Pieces pieces, std::uint64_t bytes);
  void send(unsigned device, Pieces pieces, const std::byte* host, std::uint64_t bytes);
  void read_with_gds(Pieces pieces, std::uint64_t begin, std::uint64_t end);
  void stream(Pieces pieces);
  void run(Pieces pieces);
  void hand_to_sink(const Piece& piece);

  Job& job_;
  unsigned worker_;
  const std::vector<std::unique_ptr<Queue>>& queues_;
  std::byte* download_;
  Inspection inspection_;
  std::vector<Op> ops_;
  Slot* slot_ = nullptr;
  std::uint64_t packed_bytes_ = 0;
  std::vector<std::shared_ptr<void>> gds_buffers_;
  std::shared_ptr<void> gds_handle_;
};

}  // namespace fst
