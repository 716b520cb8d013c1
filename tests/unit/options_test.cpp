// Options as a C++ caller gives them: as text, or assigned.
#include <algorithm>
#include <random>

#include "checkpoint/header.hpp"
#include "fst/fst.hpp"
#include "support/catch.hpp"
#include "support/temporary_folder.hpp"
#include "sys/numbers.hpp"

namespace fst::test {
namespace {

/// A file with one tensor of random bytes.
struct RandomFile {
  TemporaryFolder folder;
  std::string path = folder.root / "model.safetensors";
  std::string data = std::string(3 * MiB, '\0');

  RandomFile() {
    std::mt19937 random(1);
    std::ranges::generate(data, [&] { return static_cast<char>(random()); });
    const std::uint64_t shape[] = {data.size()};
    const std::vector<HeaderEntry> entries = {{"w", DType::u8, shape}};
    const std::string contents = encode_header(entries, {}, 8) + data;
    File::open_for_writing(path).write(0, std::as_bytes(std::span(contents)));
  }
};

}  // namespace

TEST_CASE("options ignore letter case and name the choices") {
  Options options;
  options.set("dtype", "BFloat16");
  options.set("chunk_size", "2MiB");
  CHECK(options.dtype == DType::bf16);
  CHECK(options.chunk_size == 2 * MiB);
  CHECK(contains(message_of(Failure::usage, [&] { options.set("io", "aio"); }), "uring"));
}

TEST_CASE("an assigned chunk size is rounded to whole blocks") {
  const auto [asked, used] = GENERATE(std::pair{5000U, 8192U}, std::pair{100'000U, 102'400U});
  const RandomFile file;
  const Model model =
      load({file.path}, {.device = "cpu", .io = Io::pread, .chunk_size = asked, .verify = Verify::off});
  const Tensor& tensor = model.at("w");
  CHECK(model.report().chunk_size == used);
  CHECK(std::ranges::equal(std::span(tensor.data.get(), tensor.bytes), std::as_bytes(std::span(file.data))));
}

TEST_CASE("an assigned value is refused wherever its text would be") {
  using Wrong = std::pair<std::string, Options>;
  const Wrong wrong =
      GENERATE(Wrong{"--chunk-size", {.chunk_size = 1000}}, Wrong{"--chunk-size", {.chunk_size = GiB}},
               Wrong{"--threads", {.threads = 257}}, Wrong{"--queue-depth", {.queue_depth = 257}},
               Wrong{"--tp", {.tp = 1025}}, Wrong{"--dtype", {.dtype = DType::i8}},
               Wrong{"--quantize", {.quantize = DType::f8_e5m2}});
  const RandomFile file;
  CHECK(contains(message_of(Failure::usage, [&] { load({file.path}, wrong.second); }),
                 wrong.first + " cannot be"));
}

}  // namespace fst::test
