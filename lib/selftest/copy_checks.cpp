// Copies, queues and checksums.
#include <algorithm>

#include "backends/host/host_backend.hpp"
#include "ops/crc.hpp"
#include "selftest/conformance.hpp"
#include "selftest/crc_oracle.hpp"

namespace fst::selftest {
namespace {

void check_pinned_reuse(Rig& rig) {
  constexpr std::size_t size = 1 << 20;
  const auto host = map_host_memory(size);
  const auto pinned = rig.device().pin({host.get(), size});
  std::byte* target = rig.put(Bytes(8 * size));
  expect_equal("the address of an allocation, modulo 256,", reinterpret_cast<std::uintptr_t>(target) % 256,
               0);
  Bytes wanted;
  for (unsigned round = 0; round < 8; ++round) {
    std::fill_n(host.get(), size, static_cast<std::byte>(round + 1));
    wanted.insert(wanted.end(), host.get(), host.get() + size);
    rig.queue->upload(target + (round * size), host.get(), size);
    rig.queue->finish();
  }
  rig.expect_at(target, wanted);
}

void check_queue_order(Rig& rig) {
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
  rig.expect_at(target, wanted);
}

void check_impossible_allocation(Rig& rig) {
  bool refused = false;
  try {
    rig.device().allocate(std::uint64_t{1} << 50);
  } catch (const Error& error) {
    refused = true;
    expect(error.failure() == Failure::system &&
               std::string_view(error.what()).find("allocate") != std::string_view::npos,
           "the error, with exit code {}, is not that of a failed allocation: {}", error.exit_code(),
           error.what());
  }
  expect(refused, "a petabyte was allocated");
  rig.context = "afterwards";
  std::byte* target = rig.put(Bytes(4, std::byte{1}));
  rig.queue->run(std::vector{Op{.dst = target, .rows = 1, .cols = 4, .conversion = Conversion::zero}});
  rig.expect_at(target, Bytes(4));
}

void check_strided_copies(Rig& rig) {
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
  rig.expect_at(target, wanted);
}

void check_transpose(Rig& rig, DType type) {
  rig.context = name_of(type);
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
  rig.expect_at(target, wanted);
}

void check_transposes(Rig& rig) {
  for (const DType type : {DType::u8, DType::bf16, DType::i32, DType::c64}) check_transpose(rig, type);
}

void expect_crc(std::uint32_t got, std::uint32_t wanted) {
  expect(got == wanted, "the CRC is {:08x}, not {:08x}", got, wanted);
}

void check_region_checksums(Rig& rig) {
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
    CrcOracle crc;
    crc.add(message);
    wanted.emplace_back(message.size(), crc.value());
    regions.push_back(region);
  }
  rig.queue->checksum(regions);
  const auto got = rig.get(sums, count);
  for (std::size_t i = 0; i < count; ++i) {
    const Region& region = regions[i];
    rig.context = fmt::format("region {}, {} rows of {} bytes, {} apart, from byte {}", i, region.rows,
                              region.row_bytes, region.pitch, region.data - device_data);
    expect_crc(crc_finish(got[i], wanted[i].first), wanted[i].second);
  }
}

void check_long_message(Rig& rig) {
  const Bytes data = rig.random_bytes(5000);
  constexpr std::uint64_t gap = std::uint64_t{1} << 33;
  CrcOracle crc;
  crc.add(data);
  crc.add_zeros(gap);
  crc.add(data);
  std::uint32_t* sum = rig.put(std::vector<std::uint32_t>(1));
  const std::byte* device_data = rig.put(data);
  rig.queue->checksum(
      std::vector{Region{.data = device_data, .row_bytes = 5000, .bytes_after = gap + 5000, .sum = sum},
                  Region{.data = device_data, .row_bytes = 5000, .sum = sum}});
  expect_crc(crc_finish(rig.get(sum, 1)[0], gap + 10'000), crc.value());
}

}  // namespace

std::vector<ConformanceCheck> copy_checks() {
  return {
      {"pinned memory may be reused once the queue has finished", 1, check_pinned_reuse},
      {"uploads and kernels keep their order in a queue", 7, check_queue_order},
      {"an impossible allocation is an error, and the device goes on working", 2,
       check_impossible_allocation},
      {"strided copies and zeroing at any alignment touch only their own bytes", 3, check_strided_copies},
      {"transposing copies move whole elements", 4, check_transposes},
      {"checksums of any region equal the CRC of the message that holds it", 5, check_region_checksums},
      {"terms of a message longer than 4 GiB add up to its CRC", 6, check_long_message},
  };
}

}  // namespace fst::selftest
