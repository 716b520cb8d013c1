#include <zlib.h>

#include <algorithm>

#include "backends/host/host_backend.hpp"
#include "conformance/rig.hpp"
#include "ops/crc.hpp"

namespace fst::test {

TEST_CASE("pinned memory may be reused once the queue has finished") {
  Rig rig(1);
  constexpr std::size_t size = 1 << 20;
  const auto host = map_host_memory(size);
  const auto pinned = rig.device().pin({host.get(), size});
  std::byte* target = rig.put(Bytes(8 * size));
  CHECK(reinterpret_cast<std::uintptr_t>(target) % 256 == 0);
  Bytes wanted;
  for (unsigned round = 0; round < 8; ++round) {
    std::fill_n(host.get(), size, static_cast<std::byte>(round + 1));
    wanted.insert(wanted.end(), host.get(), host.get() + size);
    rig.queue->upload(target + (round * size), host.get(), size);
    rig.queue->finish();
  }
  CHECK((rig.get(target, wanted.size()) == wanted));
}

TEST_CASE("uploads and kernels keep their order in a queue") {
  Rig rig(7);
  constexpr std::uint32_t size = 4 << 20;
  constexpr std::size_t rounds = 6;
  const Bytes wanted = rig.random_bytes(rounds * size);
  const auto host = map_host_memory(wanted.size());
  std::ranges::copy(wanted, host.get());
  const auto pinned = rig.device().pin({host.get(), wanted.size()});
  std::byte* staging = rig.put(Bytes(size));
  std::byte* target = rig.put(Bytes(wanted.size()));
  for (std::size_t round = 0; round < rounds; ++round) {
    rig.queue->upload(staging, host.get() + (round * size), size);
    rig.queue->run(std::vector{Op{.src = staging, .dst = target + (round * size), .rows = 1, .cols = size}});
  }
  CHECK((rig.get(target, wanted.size()) == wanted));
}

TEST_CASE("an impossible allocation is an error, and the device goes on working") {
  Rig rig(2);
  CHECK(contains(message_of(Failure::system, [&] { rig.device().allocate(std::uint64_t{1} << 50); }),
                 "allocate"));
  std::byte* target = rig.put(Bytes(4, std::byte{1}));
  rig.queue->run(std::vector{Op{.dst = target, .rows = 1, .cols = 4, .conversion = Conversion::zero}});
  CHECK((rig.get(target, 4) == Bytes(4)));
}

TEST_CASE("strided copies and zeroing at any alignment touch only their own bytes") {
  Rig rig(3);
  const Bytes source = rig.random_bytes(1 << 20);
  const std::byte* device_source = rig.put(source);
  Bytes wanted = rig.random_bytes(12 << 20);
  std::byte* target = rig.put(wanted);
  std::vector<Op> ops;
  for (std::size_t at = 0; ops.size() < 300;) {
    const std::uint32_t unit = rig.below(3) == 0 ? 16 : 1;
    const std::uint32_t rows = rig.below(2) == 0 ? 1 : 1 + rig.below(40);
    const std::uint32_t cols = unit * (1 + rig.below(rig.below(4) == 0 ? 100'000 / rows / unit : 70));
    const std::size_t from = std::size_t{unit} * rig.below(1000);
    at = (at + rig.below(20) + unit) / unit * unit;
    Op op{device_source + from,         target + at, cols + (unit * rig.below(50)),
          cols + (unit * rig.below(9)), rows,        cols};
    if (rig.below(5) == 0) op.conversion = Conversion::zero;
    for (std::size_t r = 0; r < rows; ++r) {
      for (std::size_t c = 0; c < cols; ++c) {
        wanted.at(at + (r * op.dst_pitch) + c) =
            op.is_byte_copy() ? source.at(from + (r * op.src_pitch) + c) : std::byte{0};
      }
    }
    at += rows * op.dst_pitch;
    ops.push_back(op);
  }
  rig.queue->run(ops);
  CHECK((rig.get(target, wanted.size()) == wanted));
}

TEST_CASE("transposing copies move whole elements") {
  Rig rig(4);
  const DType type = GENERATE(DType::u8, DType::bf16, DType::i32, DType::c64);
  const std::size_t size = bits_of(type) / 8;
  constexpr std::uint32_t rows = 37;
  constexpr std::uint32_t cols = 1100;
  const Bytes source = rig.random_bytes(size * rows * cols);
  Bytes wanted(source.size());
  for (std::size_t i = 0; i < std::size_t{rows} * cols; ++i) {
    std::copy_n(&source[i * size], size, &wanted[((i % cols * rows) + (i / cols)) * size]);
  }
  std::byte* target = rig.put(Bytes(source.size()));
  rig.queue->run(std::vector{Op{rig.put(source, 3), target, cols * size, rows * size, rows, cols,
                                Conversion::none, type, type, true}});
  CHECK((rig.get(target, wanted.size()) == wanted));
}

TEST_CASE("checksums of any region equal zlib's of the message that it stands in") {
  Rig rig(5);
  const Bytes data = rig.random_bytes(3 << 20);
  const std::byte* device_data = rig.put(data);
  constexpr std::size_t count = 200;
  std::uint32_t* sums = rig.put(std::vector<std::uint32_t>(count));
  std::vector<Region> regions;
  std::vector<std::pair<std::size_t, std::uint32_t>> wanted;
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint64_t rows = i % 2 == 0 ? 1 : 1 + rig.below(300);
    std::uint64_t width = i < 40 ? i : rig.below((i % 5 == 0 ? 2'000'000 : 20'000) / rows);
    if (i % 7 == 0) width = width / 16 * 16;
    const std::size_t start = i % 3 == 0 ? 0 : rig.below(100);
    const Region region{device_data + start,
                        rows,
                        width,
                        width + (rig.below(2) * std::uint64_t{rig.below(300)}),
                        width + (rig.below(2) * std::uint64_t{rig.below(100)}),
                        rig.below(2) * std::uint64_t{rig.below(100'000)},
                        sums + i};
    Bytes message(((rows - 1) * region.message_pitch) + width + region.bytes_after);
    for (std::size_t r = 0; r < rows; ++r)
      std::copy_n(&data[start + (r * region.pitch)], width, message.data() + (r * region.message_pitch));
    wanted.emplace_back(message.size(),
                        crc32_z(0, reinterpret_cast<const Bytef*>(message.data()), message.size()));
    regions.push_back(region);
  }
  rig.queue->checksum(regions);
  const auto got = rig.get(sums, count);
  for (std::size_t i = 0; i < count; ++i) {
    INFO("region " << i);
    CHECK(crc_finish(got[i], wanted[i].first) == wanted[i].second);
  }
}

TEST_CASE("terms of a message longer than 4 GiB add up to zlib's CRC") {
  Rig rig(6);
  const Bytes data = rig.random_bytes(5000);
  const auto crc = crc32_z(0, reinterpret_cast<const Bytef*>(data.data()), data.size());
  const Bytes zeros(1 << 20);
  auto gap_crc = crc32_z(0, reinterpret_cast<const Bytef*>(zeros.data()), zeros.size());
  z_off_t gap = 1 << 20;
  for (; gap < (z_off_t{1} << 33); gap *= 2) gap_crc = crc32_combine(gap_crc, gap_crc, gap);
  std::uint32_t* sum = rig.put(std::vector<std::uint32_t>(1));
  const std::byte* device_data = rig.put(data);
  rig.queue->checksum(
      std::vector{Region{.data = device_data, .row_bytes = 5000, .bytes_after = gap + 5000ULL, .sum = sum},
                  Region{.data = device_data, .row_bytes = 5000, .sum = sum}});
  CHECK(crc_finish(rig.get(sum, 1)[0], gap + 10'000) ==
        crc32_combine(crc32_combine(crc, gap_crc, gap), crc, 5000));
}

}  // namespace fst::test
