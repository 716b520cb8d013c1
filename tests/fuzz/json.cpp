#include "sys/json.hpp"

#include "sys/json_writer.hpp"
#include "target.hpp"

void fst::test::fuzz(const std::string& input) {
  const std::string written = JsonWriter(1).value(parse_json(input, "fuzz", Failure::usage)).finish();
  // Failure::system, because it must not be refused.
  expect(JsonWriter(1).value(parse_json(written, "again", Failure::system)).finish() == written,
         "JSON survives a round trip");
}
