// The host's encoder and decoder of frames. The conformance checks in lib/selftest hold the decoder to frames
// that the encoder would never write.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <utility>

#include "ops/huffman.hpp"
#include "ops/packing.hpp"
#include "selftest/frame_oracle.hpp"
#include "support/catch.hpp"

namespace fst::test {
namespace {

using FrameBytes = std::vector<std::byte>;

/// Has no room to spare, so that a sanitizer sees any overrun.
struct StoredFrame {
  explicit StoredFrame(const FrameBytes& data) {
    FrameBytes room(data.size(), std::byte{0xee});
    const PackedFrame packed = pack_frame(data, room);
    packing = packed.packing;
    bytes = FrameBytes(room.begin(), room.begin() + packed.bytes);
  }

  [[nodiscard]] bool unpacks_to(const FrameBytes& data) const {
    FrameBytes unpacked(data.size());
    return unpack_frame(packing, bytes, unpacked) && unpacked == data;
  }

  [[nodiscard]] bool is_what_the_format_specifies(const FrameBytes& data) const {
    if (packing == Packing::plain) return bytes == data;
    const auto& method = selftest::oracle_methods.at(static_cast<std::size_t>(packing) - 1);
    return bytes == write_frame(method, selftest::code_of_frame(bytes), data);
  }

  Packing packing;
  FrameBytes bytes;
};

/// Normally distributed numbers, cut down to a floating-point type of this many bits.
FrameBytes normal_weights(unsigned bits, int exponent_bits, float deviation, std::size_t bytes) {
  std::mt19937 random(bits + exponent_bits);
  std::normal_distribution<float> normal(0, deviation);
  const float to_its_bias = std::ldexp(1.0F, (1 << (exponent_bits - 1)) - 128);
  FrameBytes data(bytes);
  for (std::size_t at = 0; at < bytes; at += bits / 8) {
    const auto wide = std::bit_cast<std::uint32_t>(normal(random) * to_its_bias);
    const std::uint32_t code =
        ((wide & 0x80000000) | (wide & 0x7fffffff) << (8 - exponent_bits)) >> (32 - bits);
    std::memcpy(&data[at], &code, bits / 8);
  }
  return data;
}

/// The fewest bits that any code of limited length takes, by trying how many symbols end at each depth.
std::uint64_t fewest_code_bits(std::vector<std::uint64_t> counts) {
  std::ranges::sort(counts, std::greater{});
  std::map<std::pair<std::size_t, std::size_t>, std::uint64_t> costs{
      {{0, 2}, 0}};  // by symbols placed, free nodes
  std::uint64_t fewest = UINT64_MAX;
  for (unsigned depth = 1; depth <= longest_code; ++depth) {
    for (const auto& [state, so_far] : std::exchange(costs, {})) {
      const auto [placed, nodes] = state;
      const std::uint64_t cost = std::accumulate(counts.begin() + placed, counts.end(), so_far);
      const std::size_t left = counts.size() - placed;
      if (nodes >= left) fewest = std::min(fewest, cost);
      for (std::size_t leaves = 0; leaves < nodes && nodes < left; ++leaves) {
        auto& next = costs.try_emplace({placed + leaves, 2 * (nodes - leaves)}, cost).first->second;
        next = std::min(next, cost);
      }
    }
  }
  return fewest;
}

}  // namespace

TEST_CASE("weights of each type shrink by the method that suits them") {
  struct Type {
    const char* name;
    unsigned bits;
    int exponent_bits;
    float deviation;
    Packing packing;
    unsigned most_percent;
  };
  for (const Type& type :
       {Type{"BF16", 16, 8, 0.02F, Packing::float16, 68}, Type{"F16", 16, 5, 0.02F, Packing::float16, 86},
        Type{"F32", 32, 8, 0.02F, Packing::float32, 84}, Type{"E4M3", 8, 4, 100, Packing::float8, 84},
        Type{"E5M2", 8, 5, 1000, Packing::float8, 73}}) {
    INFO(type.name);
    const FrameBytes data = normal_weights(type.bits, type.exponent_bits, type.deviation, frame_bytes);
    const StoredFrame frame(data);
    CHECK(frame.packing == type.packing);
    CHECK(100 * frame.bytes.size() <= type.most_percent * data.size());
    CHECK(frame.is_what_the_format_specifies(data));
    CHECK(frame.unpacks_to(data));
  }
}

TEST_CASE("any data is stored plain or 2% smaller, as the format specifies, and comes back") {
  std::mt19937 random(19);
  std::map<Packing, unsigned> uses;
  for (unsigned round = 0; round < 120; ++round) {
    const auto& method = selftest::oracle_methods.at(round % 3);
    const std::size_t groups =
        round < 3 ? frame_bytes / group_bytes : 1 + (random() % (round % 4 == 0 ? 100 : 1500));
    // From one symbol alone to all of them equally often.
    const unsigned symbols = round % 10 == 0 ? 1 : 1 + (random() % 256);
    const unsigned skew = random() % 12;
    FrameBytes data(groups * group_bytes);
    for (std::size_t at = 0; at < data.size(); at += method.value_bytes) {
      const unsigned drawn = random() % symbols;
      const unsigned symbol = (round + (drawn >> (random() % (skew + 1)))) % 256;
      const std::uint32_t value = method.with_symbol(random(), symbol);
      std::memcpy(&data[at], &value, method.value_bytes);
    }
    INFO("round " << round);
    const StoredFrame frame(data);
    ++uses[frame.packing];
    REQUIRE((frame.packing == Packing::plain || 50 * frame.bytes.size() <= 49 * data.size()));
    REQUIRE(frame.is_what_the_format_specifies(data));
    REQUIRE(frame.unpacks_to(data));
  }
  CHECK(uses.size() == 4);
}

TEST_CASE("noise is stored plain, even if the groups that are sampled would shrink") {
  std::mt19937 random(7);
  FrameBytes data(frame_bytes);
  std::ranges::generate(data, [&] { return static_cast<std::byte>(random()); });
  CHECK(StoredFrame(data).packing == Packing::plain);
  for (std::size_t at = 0; at < data.size(); at += 65 * group_bytes)
    std::fill_n(&data[at], group_bytes, std::byte{0});
  const StoredFrame frame(data);
  CHECK(frame.packing == Packing::plain);
  CHECK(frame.unpacks_to(data));
}

TEST_CASE("a code is the shortest that keeps to the limit on lengths") {
  std::mt19937 random(3);
  unsigned at_the_limit = 0;
  for (unsigned round = 0; round < 30; ++round) {
    SymbolCounts counts{};
    std::vector<std::uint64_t> used(2 + round);
    for (std::size_t i = 0; i < used.size(); ++i) {
      const unsigned most = 1U << (random() % 16);
      used[i] = counts.at(((i * 37) + round) % 256) = 1 + (random() % most);
    }
    const CodeLengths lengths = best_code_lengths(counts);
    CHECK(is_complete(lengths));
    CHECK(std::inner_product(counts.begin(), counts.end(), lengths.begin(), std::uint64_t{0}) ==
          fewest_code_bits(used));
    at_the_limit += std::ranges::max(lengths) == longest_code ? 1 : 0;
  }
  CHECK(at_the_limit > 5);
}

TEST_CASE("no bit of a frame can change unnoticed") {
  const FrameBytes data = normal_weights(16, 8, 0.02F, 4096 + 160);
  StoredFrame frame(data);
  REQUIRE(frame.packing == Packing::float16);
  const std::size_t rests_end = selftest::oracle_rests_at + (data.size() / 2);
  std::mt19937 random(5);
  unsigned unnoticed = 0;
  for (std::size_t at = 0; at < frame.bytes.size(); ++at) {
    if (at == selftest::oracle_rests_at + 8) at = rests_end - 8;  // one rest is like another
    const std::byte bit = std::byte{1} << (random() % 8);
    frame.bytes[at] ^= bit;
    unnoticed += frame.unpacks_to(data) ? 1 : 0;
    frame.bytes[at] ^= bit;
  }
  CHECK(unnoticed == 0);
  CHECK(frame.unpacks_to(data));
}

TEST_CASE("sizes and methods that no frame has are malformed") {
  const FrameBytes data = normal_weights(16, 8, 0.02F, 8192);
  const StoredFrame frame(data);
  FrameBytes into(data.size());
  CHECK_FALSE(unpack_frame(Packing::plain, frame.bytes, into));
  CHECK_FALSE(unpack_frame(frame.packing, {}, into));
  CHECK_FALSE(unpack_frame(frame.packing, std::span(frame.bytes).first(frame.bytes.size() - 1), into));
  CHECK_FALSE(unpack_frame(static_cast<Packing>(4), frame.bytes, into));

  // This one keeps every rule but that it must shrink.
  const FrameBytes zeros(1024);
  into.resize(zeros.size());
  CHECK_FALSE(unpack_frame(Packing::float16, write_frame(selftest::oracle_methods[1], {1, 1}, zeros), into));
}

}  // namespace fst::test
