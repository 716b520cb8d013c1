#include <fmt/core.h>

#include <filesystem>
#include <map>
#include <random>

#include "checkpoint/crc_text.hpp"
#include "checkpoint/file_name.hpp"
#include "checkpoint/header.hpp"
#include "checkpoint/index.hpp"
#include "checkpoint/name_table.hpp"
#include "fst/fst.hpp"
#include "support/catch.hpp"
#include "support/temporary_folder.hpp"
#include "sys/numbers.hpp"
#include "verify/sha256.hpp"

namespace fst::test {
namespace {

struct CheckpointFolder : TemporaryFolder {
  /// A sparse file of one tensor.
  void add(const std::string& name, std::uint64_t bytes) const {
    const std::string json =
        fmt::format(R"({{"w":{{"dtype":"U8","shape":[{0}],"data_offsets":[0,{0}]}}}})", bytes);
    std::filesystem::create_directories((root / name).parent_path());
    replace_file(root / name, static_cast<char>(json.size()) + std::string(7, '\0') + json);
    std::filesystem::resize_file(root / name, 8 + json.size() + bytes);
  }
};

}  // namespace

TEST_CASE("hashing stops when progress throws") {
  const CheckpointFolder folder;
  const std::string blob = "blobs/" + std::string(64, 'a');
  folder.add(blob, GiB);
  std::filesystem::create_symlink(blob, folder.root / "model.safetensors");
  const auto cancel = [](const Progress& progress) {
    if (progress.stage == "hashing" && progress.total_bytes > GiB)
      throw Error(Failure::too_slow, "cancelled");
  };
  Diagnostics diagnostics;
  const Catalog catalog = open_catalog({folder.root}, {});
  CHECK(message_of(Failure::too_slow, [&] { check_sha256(catalog, diagnostics, cancel); }) == "cancelled");
  CHECK(diagnostics.empty());
}

TEST_CASE("a checkpoint opened for one saved rank plans no other") {
  const CheckpointFolder folder;
  folder.add("model-rank-0-part-0.safetensors", 4);
  folder.add("model-rank-1-part-0.safetensors", 8);
  const Checkpoint checkpoint({folder.root}, {.rank = 1});
  const std::vector<Tensor> tensors = Plan(checkpoint, {.device = "cpu"}).tensors();
  REQUIRE(tensors.size() == 1);
  CHECK(tensors[0].rank == 1);
  CHECK(tensors[0].bytes == 8);
  CHECK(contains(message_of(Failure::usage, [&] { Plan(checkpoint, {.device = "cpu", .rank = 0}); }),
                 "rank 1 alone"));
}

TEST_CASE("a header places tensors past 4 GiB and at odd offsets") {
  const std::string json = R"({"b":{"dtype":"F32","shape":[],"data_offsets":[6000000000,6000000004]},)"
                           R"("a":{"dtype":"BF16","shape":[3,1000000000],"data_offsets":[0,6000000000]}})";
  const std::string start = static_cast<char>(json.size()) + std::string(7, '\0') + json;
  REQUIRE(start.size() % 2 == 1);
  const Header header = parse_header(start, start.size() + 6'000'000'004, "x", false);
  REQUIRE(header.tensors.size() == 2);
  CHECK(header.tensors[0].name == "a");
  CHECK(header.tensors[0].offset == start.size());
  CHECK(header.tensors[0].bytes == 6'000'000'000);
  CHECK(header.tensors[1].offset == start.size() + 6'000'000'000);
  CHECK(header.tensors[1].shape.empty());
}

TEST_CASE("a file's name tells its variant") {
  const std::map<std::string, std::string> variants = {
      {"model.safetensors", "default"},
      {"Llama-3.1-8B.SafeTensors", "default"},
      {"model.00001.safetensors", "default"},
      {"model.safetensors-00001-of-00014.safetensors", "default"},
      {"flux1-dev.fp8.sft", "fp8"},
      {"diffusion_pytorch_model.non_ema.safetensors", "non_ema"},
      {"diffusion_pytorch_model.fp16-00001-of-00002.safetensors", "fp16"},
      {"diffusion_pytorch_model-00001-of-00002.fp16.safetensors", "fp16"},
      {"diffusion_pytorch_model.safetensors.index.fp16.json", "fp16"},
      {"diffusion_pytorch_model.safetensors.fp16.index.json", "fp16"},
      {"consolidated.00.safetensors", "consolidated"},
      {"adapter_model.safetensors", "adapter"},
      {"model-rank-10-part-0.safetensors", "ranks"},
      {"pytorch_model.bin.index.json", "no weights"},
      {"model.safetensors.incomplete", "no weights"},
      {"config.json", "no weights"},
  };
  for (const auto& [name, variant] : variants) {
    INFO(name);
    CHECK(classify_name(name).value_or(WeightsName{.variant = "no weights"}).variant == variant);
  }
  CHECK(classify_name("sd.pruned.safetensors")->variant == "default");
  CHECK(classify_name("sd.pruned.safetensors", "pruned")->variant == "pruned");
}

TEST_CASE("spellings of one file in an index are one file") {
  const Index index = parse_index(R"({"weight_map": {"a": "z", "b": "./y", "c": "d/../z", "d": "y"}})", "x");
  REQUIRE(index.files == std::vector<std::string>{"y", "z"});
  std::string supplied;
  for (const IndexEntry& entry : index.entries)
    supplied += fmt::format("{}{} ", entry.name, index.files[entry.file]);
  CHECK(supplied == "az by cz dy ");
}

TEST_CASE("a name table agrees with a map") {
  std::mt19937 random(1);
  std::vector<MetadataEntry> items(5000);
  for (MetadataEntry& item : items) item.name = std::to_string(random() % 4000);
  NameTable table(items);
  std::map<std::string, std::optional<std::size_t>> holders;
  for (std::size_t i = 0; i < items.size(); ++i) {
    REQUIRE(table.put(i) == holders[items[i].name]);
    holders[items[i].name] = i;
  }
  for (int name = 0; name < 4000; ++name)
    REQUIRE(table.find(std::to_string(name)) == holders[std::to_string(name)]);
}

TEST_CASE("a stored checksum is eight hex digits") {
  CHECK(parse_crc("cbF43926") == 0xcbf43926);
  for (const char* bad : {"", "cbf4392", "0cbf43926", "0xf43926", "-bf43926", "cbf4392 "})
    CHECK_FALSE(parse_crc(bad));
}

}  // namespace fst::test
