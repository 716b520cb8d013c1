// The input is a method in one byte, the number of unpacked groups in two, and a frame.
#include <span>
#include <vector>

#include "ops/packing.hpp"
#include "selftest/frame_oracle.hpp"
#include "sys/fail.hpp"
#include "target.hpp"

namespace fst::test {
namespace {

using Bytes = std::vector<std::byte>;

void expect_round_trip(const Bytes& data) {
  Bytes room(data.size());
  const PackedFrame packed = pack_frame(data, room);
  Bytes again(data.size());
  expect(
      unpack_frame(packed.packing, Bytes(room.begin(), room.begin() + packed.bytes), again) && again == data,
      "what is packed comes back");
}

}  // namespace

void fuzz(const std::string& input) {
  constexpr std::size_t prefix = 3;
  if (input.size() < prefix + group_bytes || input.size() > frame_bytes) fail(Failure::usage, "not a frame");
  const auto number = [&](std::size_t at) -> unsigned { return static_cast<unsigned char>(input[at]); };
  const auto stored =
      std::as_bytes(std::span(input)).subspan(prefix, (input.size() - prefix) / group_bytes * group_bytes);
  const Bytes packed(stored.begin(), stored.end());
  expect_round_trip(packed);

  const selftest::OracleMethod& method = selftest::oracle_methods.at((number(0) + 2) % 3);
  Bytes data(std::clamp((number(1) | number(2) << 8) * group_bytes, group_bytes, frame_bytes));
  if (!unpack_frame(method.packing, packed, data)) fail(Failure::checkpoint, "malformed");
  expect(write_frame(method, selftest::code_of_frame(packed), data) == packed,
         "a code and data have only one frame");
  expect_round_trip(data);
}

}  // namespace fst::test
