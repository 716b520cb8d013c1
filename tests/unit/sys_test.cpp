#include "fst/options.hpp"
#include "support/catch.hpp"
#include "support/temporary_folder.hpp"
#include "sys/file.hpp"
#include "sys/json_writer.hpp"
#include "sys/numbers.hpp"
#include "sys/parallel.hpp"
#include "sys/text.hpp"

namespace fst::test {

TEST_CASE("names stay text on a terminal") {
  CHECK(printable("a\x1b[2J\n") == "a\\x1b[2J\\x0a");
  CHECK(printable("gewicht-ü-重み") == "gewicht-ü-重み");
  CHECK(printable("\xc2\x9b") == "\\xc2\\x9b");
  CHECK(printable("\xff\xe2") == "\\xff\\xe2");
}

TEST_CASE("sizes take the usual spellings") {
  CHECK(parse_size("2M") == 2 * MiB);
  CHECK(parse_size("2 mib") == 2 * MiB);
  CHECK(parse_size("1.5GB") == 1'500'000'000);
  CHECK(parse_size("4096") == 4096);
  for (const char* bad : {"", "M", "-1", "2X", "nan", "inf", "2MBB"}) CHECK_FALSE(parse_size(bad));
}

TEST_CASE("JSON survives a round trip, Python's non-finite numbers included") {
  const std::string text =
      R"({"a": [1, 2.50, 1E-05, -0, NaN, Infinity, -Infinity, null, true], "b\"": {"c": "\u001b"}})";
  CHECK(JsonWriter(0).value(parse_json(text, "x", Failure::usage)).finish() == text + "\n");
}

TEST_CASE("JSON is laid out and escaped as in the files that release 0.1 wrote") {
  const Json json =
      parse_json(R"({"a":{},"b":[[],{"c":[1,2],"d":"x,\n\u007F\u0000\/é"}]})", "x", Failure::usage);
  CHECK(JsonWriter(2).value(json).finish() == R"({
  "a": {},
  "b": [
    [],
    {"c": [1, 2], "d": "x,\u000a\u007f\u0000/é"}
  ]
}
)");
}

TEST_CASE("JSON may nest as deep as the limit, and no deeper") {
  const auto nested = [](std::size_t depth) {
    return "{\"a\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  CHECK(parse_json(nested(json_depth_limit), "x", Failure::usage).find("a") != nullptr);
  for (const std::size_t depth : {json_depth_limit + 1, 1'000'000U})
    CHECK(contains(message_of(Failure::usage, [&] { parse_json(nested(depth), "x", Failure::usage); }),
                   "nests"));
}

TEST_CASE("JSON members are found in any letter case, and the exact one wins") {
  const Json json = parse_json(R"({"key": 1, "KEY": 2, "Other": 3})", "x", Failure::usage);
  CHECK(json.find("key")->as_unsigned() == 1);
  CHECK(json.find("other")->as_unsigned() == 3);
  CHECK(json.find("absent") == nullptr);
}

TEST_CASE("a long array of tiny values stays text, and never passes for an empty one") {
  std::string numbers = "[0";
  for (int i = 0; i < 150'000; ++i) numbers += ", [1]";
  const std::string text = R"({"inner": {"bulk": )" + numbers + R"(], "after": [1, 2]}})";
  const Json json = parse_json(text, "x", Failure::usage);
  const Json& inner = *json.find("inner");
  CHECK(inner.find("after")->items.size() == 2);
  CHECK(
      contains(message_of(Failure::checkpoint, [&] { static_cast<void>(inner.find("bulk")); }), "too long"));
  const bool is_written_back = JsonWriter(0).value(json).finish() == text + "\n";
  CHECK(is_written_back);
}

TEST_CASE("broken JSON is refused by name") {
  const std::string text =
      GENERATE(as<std::string>(), "", "[]", "{", "{} {}", R"({"a":1,})", R"({"a":tru})", R"({"a":01})",
               R"({"a":1}})", R"({"a":"\udc00"})", "{\"\xff\":1}", "{\"a\":\"\xf0", std::string("{}\0x", 4));
  INFO(text);
  CHECK(contains(message_of(Failure::usage, [&] { parse_json(text, "f.json", Failure::usage); }), "f.json"));
}

TEST_CASE("an exception from the poll stops parallel tasks") {
  const auto spin = [](std::size_t, const std::stop_token& stop) {
    while (!stop.stop_requested()) continue;
  };
  const auto cancel = [] { throw Error(Failure::system, "cancelled"); };
  CHECK(message_of(Failure::system, [&] { parallel_for(100, 2, spin, cancel); }) == "cancelled");
}

TEST_CASE("the wait for a lock is bounded") {
  const TemporaryFolder folder;
  const std::string path = folder.root / "manifest.json";
  constexpr std::chrono::milliseconds patience{20};
  File holder = lock_file(path, patience);
  CHECK(message_of(Failure::system, [&] { lock_file(path, patience); }) ==
        path + ": another process has kept it locked for 0.02 s. End that process, and try again.");
  holder = File();
  CHECK_NOTHROW(lock_file(path, patience));
}

}  // namespace fst::test
