// What a back end needs for the caller's memory: casts between any numbers, and knowing its own addresses.
#include "selftest/conformance.hpp"

namespace fst::selftest {
namespace {

/// Casts random values, plainly and transposed, and compares with what C++ makes of them.
template <class From, class To>
void check_general_cast(Rig& rig, DType from, DType to) {
  constexpr std::uint32_t rows = 37;
  constexpr std::uint32_t cols = 53;
  std::vector<From> values(std::size_t{rows} * cols);
  for (From& value : values) {
    const auto wide =
        static_cast<std::int64_t>((std::uint64_t{rig.below(1ULL << 32)} << 32) | rig.below(1ULL << 32));
    value = static_cast<From>(wide >> rig.below(64));
  }
  for (const bool transposed : {false, true}) {
    rig.context = fmt::format("{} to {}{}", name_of(from), name_of(to), transposed ? ", transposed" : "");
    To* result = rig.put(std::vector<To>(values.size()));
    rig.queue->run(std::vector{Op{reinterpret_cast<const std::byte*>(rig.put(values, 1)),
                                  reinterpret_cast<std::byte*>(result), cols * sizeof(From),
                                  (transposed ? rows : cols) * sizeof(To), rows, cols,
                                  Conversion::general_cast, from, to, transposed}});
    std::vector<To> expected(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): I8 is a number
      expected[transposed ? (i % cols * rows) + (i / cols) : i] =
          to == DType::boolean ? static_cast<To>(values[i] != 0) : static_cast<To>(values[i]);
    }
    rig.expect_at(result, expected);
  }
}

void check_general_casts(Rig& rig) {
  check_general_cast<std::int64_t, std::int32_t>(rig, DType::i64, DType::i32);
  check_general_cast<std::int8_t, std::int64_t>(rig, DType::i8, DType::i64);
  check_general_cast<std::uint8_t, std::int16_t>(rig, DType::u8, DType::i16);
  check_general_cast<std::int16_t, std::uint8_t>(rig, DType::i16, DType::boolean);
  check_general_cast<std::int64_t, float>(rig, DType::i64, DType::f32);
  check_general_cast<std::uint64_t, double>(rig, DType::u64, DType::f64);
  check_general_cast<std::int32_t, double>(rig, DType::i32, DType::f64);
  check_general_cast<float, double>(rig, DType::f32, DType::f64);
}

void check_own_memory(Rig& rig) {
  std::byte* own = rig.put(Bytes(1000));
  Bytes on_host(10);
  expect(!rig.device().find_foreign(std::vector{own, own + 999}), "its own memory was called foreign");
  expect(rig.device().find_foreign(std::vector{own, reinterpret_cast<std::byte*>(4096)}) == 1,
         "an address that nothing maps was not found foreign");
  const bool host_is_foreign = rig.device().find_foreign(std::vector{on_host.data()}).has_value();
  expect(host_is_foreign != rig.device().is_host(), "host memory was called {}",
         host_is_foreign ? "foreign" : "its own");
  for (const Fence has_passed = rig.device().mark(nullptr); !has_passed();) continue;
  rig.context = "after the questions, which must leave no error behind";
  rig.expect_at(own, Bytes(1000));
}

}  // namespace

std::vector<ConformanceCheck> caller_memory_checks() {
  return {
      {"a general cast gives what C++ gives", 31, check_general_casts},
      {"a device tells its own memory from any other", 32, check_own_memory},
  };
}

}  // namespace fst::selftest
