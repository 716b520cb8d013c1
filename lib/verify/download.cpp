#include "verify/download.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "schedule/geometry.hpp"
#include "sys/machine.hpp"
#include "sys/parallel.hpp"

namespace fst {

void append_blocks(const Layout& layout, std::uint32_t output, std::vector<Block>& blocks) {
  const Output& tensor = layout.outputs[output];
  if (tensor.bytes == 0) return;
  // What lies between the rows is downloaded with them, so it counts.
  const std::uint64_t size = tensor.row_stride == 0
                                 ? 4 * MiB
                                 : divide_up(4 * MiB, tensor.row_stride) * whole_extent(tensor).row_bytes;
  for (std::uint64_t offset = 0; offset < tensor.bytes; offset += size) {
    blocks.push_back({output, offset, std::min(size, tensor.bytes - offset)});
  }
}

void visit_blocks(const Layout& layout, std::span<const Tensor> tensors, std::span<const Block> blocks,
                  const std::vector<std::shared_ptr<Device>>& devices,
                  const std::function<void(const Block&, std::span<const std::byte>)>& visit,
                  std::string_view stage, const OnProgress& on_progress, unsigned most_threads) {
  std::uint64_t total = 0;
  for (const Block& block : blocks) total += block.bytes;
  std::atomic<std::uint64_t> done = 0;
  std::atomic<std::size_t> next = 0;
  const auto take_blocks = [&](std::size_t, const std::stop_token& stop) {
    std::vector<std::byte> buffer;
    std::vector<std::unique_ptr<Queue>> queues(devices.size());
    const auto fetch = [&](const Block& block) -> std::span<const std::byte> {
      const Output& output = layout.outputs[block.output];
      const Tensor& tensor = tensors[block.output];
      if (!tensor.data) return {};
      const std::uint64_t row_bytes = output.row_stride == 0 ? block.bytes : whole_extent(output).row_bytes;
      const Extent rows = in_memory(output, {block.offset, block.bytes / row_bytes, row_bytes, row_bytes});
      const std::byte* start = tensor.data.get() + rows.offset;
      if (tensor.device.kind == DeviceKind::cpu && rows.contiguous()) return {start, block.bytes};

      const auto device =
          std::ranges::find(devices, tensor.device, [](const auto& each) { return each->info().id; });
      auto& queue = queues[device - devices.begin()];
      if (!queue) queue = (*device)->make_queue();
      buffer.resize(std::max(buffer.size(), rows.end() - rows.offset));
      queue->download(buffer.data(), start, rows.end() - rows.offset);
      queue->finish();
      for (std::uint64_t row = 1; row < rows.rows; ++row) {
        std::memmove(&buffer[row * row_bytes], &buffer[row * rows.pitch], row_bytes);
      }
      return {buffer.data(), block.bytes};
    };
    for (std::size_t i = 0; !stop.stop_requested() && (i = next++) < blocks.size();) {
      visit(blocks[i], fetch(blocks[i]));
      done += blocks[i].bytes;
    }
  };
  const auto threads = within_descriptors(std::min<std::size_t>({usable_cpus(), most_threads, blocks.size()}),
                                          2);  // a visit may open files
  parallel_for(threads, threads, take_blocks, [&] {
    if (on_progress) on_progress({stage, done, total});
  });
}

}  // namespace fst
