// Runs a fuzz target on files. Those named good-* must be accepted, and those named bad-* refused.
#include <span>

#include "checkpoint/paths.hpp"
#include "sys/file.hpp"
#include "target.hpp"

int main(int argc, char** argv) {
  using namespace fst;
  test::expect(argc > 1, "there are files to replay");
  for (const char* path : std::span(argv + 1, argv + argc)) {
    std::fprintf(stderr, "%s\n", path);
    const File file = File::open(path, Failure::usage);
    std::string input(file.identity().size, '\0');
    file.read(0, std::as_writable_bytes(std::span(input)));
    const bool accepted = test::try_input(input);
    test::expect(!file_name_of(path).starts_with(accepted ? "bad-" : "good-"),
                 "a seed's name tells its fate");
  }
}
