// Unpacking frames, sound and damaged.
#include <algorithm>
#include <numeric>

#include "selftest/conformance.hpp"
#include "selftest/crc_oracle.hpp"
#include "selftest/frame_oracle.hpp"

namespace fst::selftest {
namespace {

/// Data, and the frame that stands for it.
struct FrameCase {
  Bytes data;
  Bytes packed;
  Packing packing = Packing::plain;
  std::uint32_t crc = 0;

  [[nodiscard]] Frame at(std::size_t from, std::size_t to) const {
    return {static_cast<std::uint32_t>(from),
            static_cast<std::uint32_t>(to),
            static_cast<std::uint32_t>(packed.size()),
            static_cast<std::uint32_t>(data.size()),
            crc,
            packing};
  }
};

std::uint32_t linear_crc_of(const Bytes& data) {
  CrcOracle of_data;
  CrcOracle of_zeros;
  of_data.add(data);
  of_zeros.add(Bytes(data.size()));
  return of_data.value() ^ of_zeros.value();
}

FrameCase plain_case(const Bytes& data) { return {data, data, Packing::plain, linear_crc_of(data)}; }

/// value_at(i) gives the data's values.
template <class ValueAt>
FrameCase coded_case(const OracleMethod& method, const OracleCode& code, std::size_t bytes,
                     const ValueAt& value_at) {
  Bytes data(bytes);
  for (std::size_t i = 0; i < bytes / method.value_bytes; ++i) {
    const std::uint32_t value = value_at(i);
    std::memcpy(data.data() + (i * method.value_bytes), &value, method.value_bytes);
  }
  FrameCase made{data, write_frame(method, code, data), method.packing, linear_crc_of(data)};
  expect(made.packed.size() < bytes, "the check's own frame of {} bytes did not shrink", bytes);
  return made;
}

/// A complete code. Its first symbol has one bit.
struct RandomCode {
  RandomCode(Rig& rig, unsigned count) : symbols(256) {
    std::iota(symbols.begin(), symbols.end(), 0);
    for (unsigned i = 0; i < count; ++i) std::swap(symbols[i], symbols[i + rig.below(256 - i)]);
    symbols.resize(count);
    lengths[symbols[0]] = lengths[symbols[1]] = 1;
    for (unsigned made = 2; made < count;) {
      std::uint8_t& halved = lengths[symbols[1 + rig.below(made - 1)]];
      if (halved < 12) lengths[symbols[made++]] = ++halved;
    }
  }

  std::vector<unsigned> symbols;
  OracleCode lengths{};
};

/// One value in `rarity` has any symbol, and the others the one with the shortest code.
FrameCase random_case(Rig& rig, const OracleMethod& method, std::size_t bytes, unsigned symbols,
                      unsigned rarity) {
  const RandomCode code(rig, symbols);
  return coded_case(method, code.lengths, bytes, [&](std::size_t /*index*/) {
    const unsigned symbol = code.symbols[rig.below(rarity) == 0 ? rig.below(symbols) : 0];
    return method.with_symbol(rig.below(1ULL << 32), symbol);
  });
}

constexpr std::byte unpack_guard{0xa5};

/// Unpacks them in one call, with guards between the results. Those are in the opposite order to the frames.
void expect_unpacked(Rig& rig, const std::vector<FrameCase>& cases) {
  Bytes packed;
  std::size_t to = group_bytes;
  for (const FrameCase& each : cases) to += each.data.size() + group_bytes;
  Bytes wanted(to, unpack_guard);
  std::byte* unpacked = rig.put(wanted);
  std::vector<Frame> frames;
  for (const FrameCase& each : cases) {
    to -= each.data.size() + group_bytes;
    frames.push_back(each.at(packed.size(), to));
    packed.insert(packed.end(), each.packed.begin(), each.packed.end());
    std::ranges::copy(each.data, &wanted[to]);
  }
  const Unpacking unpacking{rig.put(packed), unpacked, rig.put(std::vector<std::uint32_t>(1))};
  rig.queue->unpack(unpacking, {});
  rig.queue->unpack(unpacking, frames);
  rig.expect_at(unpacked, wanted);
  expect_equal("the fault word", rig.get(unpacking.fault, 1)[0], 0);
}

void check_unpacking_every_pattern(Rig& rig) {
  OracleCode code{};
  code.fill(9);
  code[0] = 1;
  code[255] = 8;
  for (const OracleMethod& method : oracle_methods) {
    rig.context = fmt::format("method {}", static_cast<int>(method.packing));
    // The patterns are the top 16 bits of every other value. Zeros in between let the frames shrink.
    std::vector<FrameCase> cases;
    for (std::uint32_t pattern = 0; pattern < 65536;) {
      cases.push_back(coded_case(method, code, frame_bytes, [&](std::size_t index) -> std::uint32_t {
        if (index % 2 != cases.size() % 2) return 0;
        return method.value_bytes == 2 ? pattern++ : pattern++ << 16 | rig.below(65536);
      }));
    }
    expect_unpacked(rig, cases);
  }
}

void check_unpacking_uneven_lanes(Rig& rig) {
  OracleCode code{};
  for (unsigned length = 1; length <= 12; ++length) code[20 * length] = length;
  code[255] = 12;
  std::vector<FrameCase> cases;
  cases.reserve(oracle_methods.size());
  for (const OracleMethod& method : oracle_methods) {
    // Lanes of nothing but the longest codes lie beside lanes of nothing but the shortest.
    cases.push_back(coded_case(method, code, frame_bytes, [&](std::size_t index) {
      const std::size_t lane = index * method.value_bytes / group_bytes % 256;
      const unsigned longest = rig.below(2) == 0 ? 240 : 255;
      const unsigned other = lane % 5 == 1 ? 20 * (1 + rig.below(12)) : 20;
      return method.with_symbol(rig.below(1ULL << 32), lane % 5 == 0 ? longest : other);
    }));
  }
  expect_unpacked(rig, cases);
}

void check_unpacking_any_size(Rig& rig) {
  std::vector<FrameCase> cases;
  for (const std::size_t bytes : {16U, 4080U, 4096U, 16'400U, frame_bytes - 16, frame_bytes})
    cases.push_back(plain_case(rig.random_bytes(bytes)));
  for (const OracleMethod& method : oracle_methods) {
    // Some lanes of the first are empty.
    cases.push_back(random_case(rig, method, method.value_bytes == 2 ? 1600 : 3520, 2, 2));
    cases.push_back(random_case(rig, method, 8192 + 16, 256, 4));
    cases.push_back(random_case(rig, method, frame_bytes - 16, 40, 2));
  }
  // More than one launch holds.
  while (cases.size() < 140) {
    const std::size_t bytes = group_bytes * (400 + rig.below(200));
    cases.push_back(cases.size() % 4 == 3 ? plain_case(rig.random_bytes(bytes))
                                          : random_case(rig, oracle_methods.at(cases.size() % 4), bytes,
                                                        2 + rig.below(255), 8));
  }
  expect_unpacked(rig, cases);
}

/// The ways to spoil a frame that isn't plain. Many leave its values and so its CRC as they were.
class Vandal {
 public:
  Vandal(Rig& rig, const OracleMethod& method, FrameCase sound)
      : rig_(rig), sound_(std::move(sound)), lanes_at_(method.lanes_at(sound_.data.size())) {}

  std::vector<std::pair<const char*, FrameCase>> damage() {
    flip("a bit of a length", 0, oracle_lane_ends_at);
    flip("a bit of a lane's end", oracle_lane_ends_at, oracle_rests_at);
    flip("a bit of a rest", oracle_rests_at, lanes_at_);
    flip("a bit of a lane", lanes_at_, lanes_at_ + end_of(255));
    flip("a bit of the last byte", sound_.packed.size() - 1, sound_.packed.size());
    start("the last bit of a lane").packed[lanes_at_ + end_of(rig_.below(256)) - 1] ^= std::byte{1};
    scramble("random lanes", lanes_at_, sound_.packed.size());
    scramble("random ends of lanes", oracle_lane_ends_at, oracle_rests_at);
    scramble("random bytes", 0, sound_.packed.size());
    std::ranges::fill(std::span(start("lanes of ones").packed).subspan(lanes_at_), std::byte{0xff});
    start("another CRC").crc ^= 1U << rig_.below(32);
    start("another method").packing = static_cast<Packing>(1 + (static_cast<int>(sound_.packing) % 3));
    start("a group too many").packed.resize(sound_.packed.size() + group_bytes);
    start("a group too few").packed.resize(sound_.packed.size() - group_bytes);
    start("only a part of the head").packed.resize(group_bytes * (1 + rig_.below(40)));
    add_code("a code too many", 12);
    add_code("a code that is too long", 13 + rig_.below(3));
    lengthen_lane();
    empty_lanes();
    return std::move(cases_);
  }

 private:
  FrameCase& start(const char* name) { return cases_.emplace_back(name, sound_).second; }

  [[nodiscard]] std::uint16_t end_of(unsigned lane) const {
    std::uint16_t end = 0;
    std::memcpy(&end, &sound_.packed[oracle_lane_ends_at + (2 * lane)], sizeof end);
    return end;
  }

  static void set_end(Bytes& packed, unsigned lane, std::uint16_t end) {
    std::memcpy(&packed[oracle_lane_ends_at + (2 * lane)], &end, sizeof end);
  }

  void flip(const char* name, std::size_t begin, std::size_t end) {
    std::byte& chosen = start(name).packed[begin + rig_.below(end - begin)];
    chosen ^= std::byte{1} << rig_.below(8);
  }

  void scramble(const char* name, std::size_t begin, std::size_t end) {
    std::ranges::copy(rig_.random_bytes(end - begin), &start(name).packed[begin]);
  }

  void add_code(const char* name, unsigned length) {
    const OracleCode code = code_of_frame(sound_.packed);
    unsigned symbol = 255;
    while (code.at(symbol) != 0) --symbol;
    start(name).packed[symbol / 2] |= static_cast<std::byte>(length << (symbol % 2 * 4));
  }

  void lengthen_lane() {
    Bytes& packed = start("a lane with a byte to spare").packed;
    const unsigned longer = rig_.below(256);
    packed.insert(packed.begin() + lanes_at_ + end_of(longer), std::byte{0});
    packed.resize((lanes_at_ + end_of(255) + group_bytes) / group_bytes * group_bytes);
    for (unsigned lane = longer; lane < 256; ++lane) set_end(packed, lane, end_of(lane) + 1);
  }

  /// All lanes but the first then start where the frame ends, and have every symbol still to read.
  void empty_lanes() {
    Bytes& packed = start("empty lanes at the frame's end").packed;
    packed.resize((lanes_at_ + group_bytes) / group_bytes * group_bytes);
    for (unsigned lane = 0; lane < 256; ++lane) set_end(packed, lane, packed.size() - lanes_at_);
  }

  Rig& rig_;
  FrameCase sound_;
  std::size_t lanes_at_;
  std::vector<std::pair<const char*, FrameCase>> cases_;
};

/// A memory checker sees a stray access only outside an allocation, and guards show one only inside.
enum class Place : std::uint8_t { allocation_end, allocation_start, between_guards };

void expect_verdict(Rig& rig, const FrameCase& frame, bool is_sound, Place place) {
  const auto put = [&](const Bytes& bytes) {
    return rig.put(bytes, place == Place::allocation_end ? (256 - bytes.size() % 256) % 256 : 0);
  };
  const Bytes guard(place == Place::between_guards ? 4096 : 0, unpack_guard);
  const Unpacking unpacking{put(frame.packed),
                            put(Bytes(frame.data.size() + (2 * guard.size()), unpack_guard)),
                            rig.put(std::vector<std::uint32_t>(1))};
  rig.queue->unpack(unpacking, std::vector{frame.at(0, guard.size())});
  expect_equal("the fault word", rig.get(unpacking.fault, 1)[0], is_sound ? 0 : guard.size() + 1);
  if (guard.empty()) return;
  rig.expect_at(unpacking.unpacked, guard);
  rig.expect_at(unpacking.unpacked + guard.size() + frame.data.size(), guard);
}

void check_damaged_frames(Rig& rig) {
  for (const OracleMethod& method : oracle_methods) {
    for (unsigned round = 0; round < 4; ++round) {
      const std::size_t bytes = round == 0 ? frame_bytes : group_bytes * (400 + rig.below(400));
      const auto place = static_cast<Place>(round % 3);
      const FrameCase sound = random_case(rig, method, bytes, 2 + rig.below(200), 4);
      const std::string name = fmt::format("{} bytes by method {}", bytes, static_cast<int>(method.packing));
      rig.context = name;
      expect_verdict(rig, sound, true, place);
      for (const auto& [damage, frame] : Vandal(rig, method, sound).damage()) {
        rig.context = name + " with " + damage;
        expect_verdict(rig, frame, false, place);
      }
    }
  }
}

void check_fault_word(Rig& rig) {
  constexpr std::size_t bytes = 5008;
  const FrameCase sound = plain_case(rig.random_bytes(bytes));
  Bytes packed = sound.packed;
  packed.insert(packed.end(), sound.packed.begin(), sound.packed.end());
  packed.back() ^= std::byte{0x80};
  const Unpacking unpacking{rig.put(packed), rig.put(Bytes(4 * bytes)),
                            rig.put(std::vector<std::uint32_t>(1))};
  rig.queue->unpack(unpacking,
                    std::vector{sound.at(bytes, 2 * bytes), sound.at(0, 3 * bytes), sound.at(bytes, bytes)});
  rig.queue->unpack(unpacking, std::vector{sound.at(bytes, 0)});
  expect_equal("the fault word", rig.get(unpacking.fault, 1)[0], (2 * bytes) + 1);
  rig.expect_at(unpacking.unpacked + (3 * bytes), sound.data);
}

}  // namespace

std::vector<ConformanceCheck> unpack_checks() {
  return {
      {"every 16-bit pattern survives each method of packing", 41, check_unpacking_every_pattern},
      {"lanes of the longest codes unpack beside lanes of the shortest", 42, check_unpacking_uneven_lanes},
      {"many frames of any size and code unpack into only their own bytes", 43, check_unpacking_any_size},
      {"a damaged frame is a fault, and touches only its own bytes", 44, check_damaged_frames},
      {"the fault word names the last damaged frame, and spares the others", 45, check_fault_word},
  };
}

}  // namespace fst::selftest
