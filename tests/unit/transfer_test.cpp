// The caller's memory, through the public API. The oracle is a loop over every element.

#include <bit>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>

#include "checkpoint/header.hpp"
#include "fst/fst.hpp"
#include "support/catch.hpp"
#include "support/temporary_folder.hpp"

namespace fst::test {
namespace {

using Numbers = std::vector<std::uint64_t>;
constexpr std::uint64_t counted = 120'000;
constexpr std::int32_t guard = -7;

/// "counting" holds 0, 1, 2, ... as I32, and "small" is six bytes, so that the first is at an odd offset.
class Counting {
 public:
  Counting() {
    static constexpr std::uint64_t small_shape[] = {2, 3};
    static constexpr std::uint64_t shape[] = {300, 400};
    const HeaderEntry entries[] = {{"small", DType::u8, small_shape}, {"counting", DType::i32, shape}};
    const MetadataEntry metadata[] = {{"format", "pt"}};
    std::vector<std::int32_t> values(counted);
    std::iota(values.begin(), values.end(), 0);
    std::string contents = encode_header(entries, metadata, 8) + "abcdef";
    contents.append(reinterpret_cast<const char*>(values.data()), counted * 4);
    File::open_for_writing(path_).write(0, std::as_bytes(std::span(contents)));
  }

  [[nodiscard]] Checkpoint open() const { return Checkpoint({path_}); }

 private:
  TemporaryFolder folder_;
  std::string path_ = folder_.root / "model.safetensors";
};

const Options on_host{.device = "cpu", .io = Io::pread, .chunk_size = 16384};

template <class Visit>
void for_each_element(const Copy& copy, const Visit& visit) {
  const Numbers& shape = *copy.shape;
  for (std::uint64_t number = 0; number < element_count(shape); ++number) {
    std::uint64_t from = copy.source_offset;
    std::uint64_t to = 0;
    for (std::uint64_t rest = number, axis = 0; axis < shape.size(); rest /= shape[axis++]) {
      from += rest % shape[axis] * copy.source_strides[axis];
      to += rest % shape[axis] * copy.strides[axis];
    }
    visit(from, to);
  }
}

/// Nested in a random order, and sometimes with gaps.
Numbers nested_strides(const Numbers& shape, std::mt19937& random) {
  Numbers order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  Numbers strides(shape.size());
  std::uint64_t stride = 1;
  for (const std::uint64_t axis : order) {
    strides[axis] = stride += random() % 3 == 0 ? random() % 3 : 0;
    stride *= shape[axis];
  }
  return strides;
}

Copy run_of(std::int32_t* data, std::uint64_t length, std::uint64_t offset = 0) {
  return {.tensor = "counting", .data = data, .shape = Numbers{length}, .source_offset = offset};
}

}  // namespace

TEST_CASE("a checkpoint lists its tensors and metadata") {
  const Counting file;
  const Checkpoint checkpoint = file.open();
  const std::vector<StoredTensor> tensors = checkpoint.tensors();
  REQUIRE(tensors.size() == 2);
  CHECK(tensors[1].name == "counting");
  CHECK(tensors[1].shape[1] == 400);
  CHECK(tensors[1].file_offset == tensors[0].file_offset + 6);
  CHECK(checkpoint.metadata().value().at(0) == std::pair<std::string, std::string>("format", "pt"));
}

TEST_CASE("views with any strides arrive, and no other byte changes") {
  const Counting file;
  Options options = on_host;
  options.verify = Verify::full;
  Transfer transfer(file.open(), options);
  std::mt19937 random(1);
  for (int trial = 0; trial < 150; ++trial) {
    Numbers shape(random() % 5);
    for (std::uint64_t& length : shape) length = 1 + (random() % (shape.size() > 2 ? 9 : 90));
    const bool casts = trial % 3 == 0;
    Copy copy{.tensor = "counting",
              .dtype = casts ? DType::f32 : DType::i32,
              .shape = shape,
              .strides = nested_strides(shape, random),
              .source_offset = random() % 5000,
              .source_strides = nested_strides(shape, random)};
    if (trial % 4 == 1 && !shape.empty()) copy.source_strides[random() % shape.size()] = random() % 3;
    std::vector<std::int32_t> memory(60'000, guard);
    std::vector<std::int32_t> expected = memory;
    copy.data = &memory[10];
    for_each_element(copy, [&](std::uint64_t from, std::uint64_t to) {
      expected.at(10 + to) =
          casts ? std::bit_cast<std::int32_t>(static_cast<float>(from)) : static_cast<std::int32_t>(from);
    });
    transfer.add({&copy, 1});
    transfer.wait();
    INFO("trial " << trial);
    REQUIRE((memory == expected));
  }
  CHECK(transfer.report().proof == Proof::recomputed);
  CHECK(transfer.report().ranks.at(0).tensors == 150);
}

TEST_CASE("two destinations are refused exactly when they share an element") {
  const Counting file;
  Transfer transfer(file.open(), on_host);
  std::mt19937 random(2);
  int refused = 0;
  for (int trial = 0; trial < 1200; ++trial) {
    std::vector<std::int32_t> memory(400, guard);
    std::vector<int> writers(memory.size());
    std::vector<Copy> copies;
    const std::uint64_t pitch = 4 + (random() % 8);
    for (int i = 0; i < 2 + (trial % 3); ++i) {
      const std::uint64_t start = random() % 60;
      copies.push_back({.tensor = "counting",
                        .data = &memory[start],
                        .shape = Numbers{1 + (random() % 5), 1 + (random() % 3)},
                        .strides = {trial % 2 == 0 ? pitch : 1 + (random() % 12), 1 + (random() % 5 / 4)},
                        .source_strides = {400, 1}});
      for_each_element(copies.back(), [&](std::uint64_t, std::uint64_t to) { ++writers.at(start + to); });
    }
    INFO("trial " << trial);
    const bool together = trial % 4 < 2;
    const auto add = [&] {
      if (together) return transfer.add(copies);
      for (const Copy& copy : copies) transfer.add({&copy, 1});
    };
    const bool overlaps = std::ranges::max(writers) > 1;
    if (overlaps) CHECK(contains(message_of(Failure::usage, add), "overlap"));
    if (!overlaps) add();
    transfer.wait();
    refused += overlaps ? 1 : 0;
    if (overlaps && !together) continue;
    CHECK(std::ranges::count(memory, guard) == (overlaps ? 400 : std::ranges::count(writers, 0)));
  }
  CHECK((refused > 150 && refused < 1050));
}

TEST_CASE("an impossible copy is refused by name, and the good ones beside it are not started") {
  const Counting file;
  const Checkpoint checkpoint = file.open();
  std::vector<std::int32_t> memory(100, guard);
  std::int32_t* spare = &memory[50];
  static const std::int32_t read_only[4] = {1, 2, 3, 4};
  const std::pair<Copy, const char*> cases[] = {
      {{.tensor = "absent", .data = spare}, "no tensor 'absent'"},
      {run_of(spare, 2, counted - 1), "out of range"},
      {run_of(spare, 2, UINT64_MAX), "out of range"},
      {{.tensor = "counting", .data = spare, .shape = Numbers{3}, .source_strides = {UINT64_MAX}},
       "out of range"},
      {{.tensor = "counting", .data = spare, .shape = Numbers{3}, .strides = {UINT64_MAX}}, "negative"},
      {{.tensor = "counting", .data = spare, .shape = Numbers{3}, .strides = {0}}, "overlap"},
      {{.tensor = "counting", .data = spare, .shape = Numbers{3}, .strides = {1, 1}}, "one stride for each"},
      {{.tensor = "counting",
        .data = spare,
        .shape = Numbers{1ULL << 32, 1ULL << 32},
        .source_strides = {0, 0}},
       "beyond any memory"},
      {{.tensor = "counting", .data = spare, .shape = Numbers{1 << 23}, .source_strides = {0}},
       "the limit is"},
      {{.tensor = "counting", .data = spare, .dtype = DType::f8_e4m3, .shape = Numbers{3}}, "no conversion"},
      {{.tensor = "small", .data = spare, .source_dtype = DType::u16}, "whole number"},
      {run_of(nullptr, 1), "null"},
      {{.tensor = "counting", .data = reinterpret_cast<char*>(spare) + 1, .shape = Numbers{3}}, "aligned"},
      {run_of(const_cast<std::int32_t*>(read_only), 4), "not writable memory of cpu"},
  };
  for (const auto& [bad, cause] : cases) {
    const Copy copies[] = {run_of(memory.data(), 10), bad};
    const std::string message = message_of(Failure::usage, [&] { checkpoint.read_into(copies, on_host); });
    INFO(message);
    CHECK(contains(message, cause));
    CHECK(contains(message, "model.safetensors"));
    CHECK(std::ranges::count(memory, guard) == 100);
  }
  Options converting = on_host;
  converting.dtype = DType::f16;
  CHECK(contains(message_of(Failure::usage, [&] { Transfer(checkpoint, converting); }), "dtype"));
}

TEST_CASE("bytes can be taken for another type, and an empty view needs no memory") {
  const Counting file;
  std::uint16_t halves[4] = {};
  const Copy copies[] = {{.tensor = "counting",
                          .data = halves,
                          .shape = Numbers{4},
                          .source_offset = 140'000,
                          .source_dtype = DType::u16},
                         run_of(nullptr, 0, counted)};
  CHECK(file.open().read_into(copies, on_host).bytes_loaded == 8);
  CHECK(std::vector(halves, halves + 4) ==
        std::vector<std::uint16_t>{70'000 - 65'536, 1, 70'001 - 65'536, 1});
}

TEST_CASE("views of one tensor as types of different widths may end anywhere") {
  const Counting file;
  const Checkpoint checkpoint = file.open();
  const std::uint64_t to_border = on_host.chunk_size - checkpoint.tensors().at(1).file_offset;
  for (std::uint64_t bytes = to_border - 4; bytes <= to_border; ++bytes) {
    std::vector<std::uint8_t> raw(bytes);
    std::vector<double> wide(counted);
    const Copy copies[] = {
        {.tensor = "counting", .data = raw.data(), .shape = Numbers{bytes}, .source_dtype = DType::u8},
        {.tensor = "counting", .data = wide.data(), .dtype = DType::f64}};
    checkpoint.read_into(copies, on_host);
    std::vector<double> expected(counted);
    std::iota(expected.begin(), expected.end(), 0);
    CHECK((wide == expected));
    CHECK(raw[4] == 1);
  }
}

TEST_CASE("a tensor of zeros is named once, and zeros within a healthy one not at all") {
  constexpr std::uint64_t shape[] = {2 * MiB};
  const HeaderEntry entries[] = {{"zeros", DType::u8, shape}, {"healthy", DType::u8, shape}};
  const std::string contents = encode_header(entries, {}, 8).append(3 * MiB, '\0').append(MiB, 'x');
  const TemporaryFolder folder;
  const std::string path = folder.root / "model.safetensors";
  File::open_for_writing(path).write(0, std::as_bytes(std::span(contents)));
  std::vector<std::byte> memory(2 * MiB);
  Transfer transfer(Checkpoint({path}), on_host);
  for (const Copy& copy : {Copy{"healthy", memory.data(), {}, Numbers{MiB}}, Copy{"zeros", memory.data()},
                           Copy{"zeros", memory.data()}}) {
    transfer.add({&copy, 1});
    transfer.wait();
  }
  const Report report = transfer.report();
  REQUIRE(report.warnings.size() == 1);
  CHECK(contains(report.warnings[0], ": 'zeros'. "));
}

TEST_CASE("copies start before the wait, and a thousand from one tensor all arrive") {
  const Counting file;
  std::vector<std::int32_t> memory(counted, guard);
  Transfer transfer(file.open(), on_host);
  std::vector<Copy> copies;
  for (std::uint64_t at = counted; at > 0; at -= 120)
    copies.push_back(run_of(&memory[at - 120], 120, at - 120));
  transfer.add(std::span(copies).first(1));
  while (transfer.report().bytes_loaded == 0) std::this_thread::yield();
  transfer.add(std::span(copies).subspan(1));
  transfer.wait();
  std::vector<std::int32_t> expected(counted);
  std::iota(expected.begin(), expected.end(), 0);
  CHECK((memory == expected));
  CHECK(transfer.report().bytes_read == counted * 4);
}

TEST_CASE("a transfer whose file has changed fails, and goes on failing") {
  const Counting file;
  const Checkpoint checkpoint = file.open();
  Transfer transfer(checkpoint, on_host);
  std::filesystem::resize_file(checkpoint.files().at(0), 1000);
  std::vector<std::int32_t> memory(counted);
  const Copy copy = run_of(memory.data(), counted);
  transfer.add({&copy, 1});
  const std::string message = message_of(Failure::system, [&] { transfer.wait(); });
  CHECK(message_of(Failure::system, [&] { transfer.add({&copy, 1}); }) == message);
}

TEST_CASE("a plan fills the caller's buffers, and refuses those that can't take it") {
  const Counting file;
  const Plan plan(file.open(), on_host);
  std::vector<std::int32_t> memory(counted + 2, guard);
  auto* bytes = reinterpret_cast<std::byte*>(memory.data());
  const auto refusal = [&](const std::vector<Buffer>& buffers) {
    return message_of(Failure::usage, [&] { static_cast<void>(plan.load_into(buffers)); });
  };
  CHECK(contains(refusal({{bytes, 6}}), "2 tensors"));
  CHECK(contains(refusal({{bytes, 5}, {bytes + 8, counted * 4}}), "'small' needs 6 bytes"));
  CHECK(contains(refusal({{bytes, 6}, {bytes + 4, counted * 4}}), "overlap"));
  CHECK(std::ranges::count(memory, guard) == counted + 2);

  const auto owner = std::make_shared<int>();
  const Model model = plan.load_into(std::vector<Buffer>{{bytes, 6}, {bytes + 8, counted * 4, owner}});
  CHECK(std::memcmp(bytes, "abcdef\xff\xff", 8) == 0);
  CHECK(memory.back() == counted - 1);
  CHECK(model.at("counting").data.get() == bytes + 8);
  CHECK(model.at("counting").crc32 == plan.load().at("counting").crc32);
  CHECK(owner.use_count() == 2);
}

}  // namespace fst::test
