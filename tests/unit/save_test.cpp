#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <filesystem>
#include <map>
#include <random>
#include <set>

#include "checkpoint/header.hpp"
#include "ops/crc.hpp"
#include "save/packed_writer.hpp"
#include "save/saved_set.hpp"
#include "save/saver.hpp"
#include "support/catch.hpp"
#include "support/temporary_folder.hpp"
#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/parallel.hpp"

namespace fst::test {
namespace {

std::uint32_t zlib_crc_of_text(const std::string& bytes) {
  return ::crc32_z(0, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

/// Outputs with their contents, and a folder to save them in.
struct SaveCase : TemporaryFolder {
  Catalog catalog;
  Layout layout;
  Options options;
  std::deque<std::string> names;
  std::deque<std::uint64_t> lengths;
  std::vector<std::string> contents;
  std::mt19937_64 random{7};

  explicit SaveCase(unsigned tp) {
    std::filesystem::create_directory(catalog.folder = root / "in");
    options.save = root / "out";
    layout.tp = tp;
    for (unsigned rank = 0; rank < tp; ++rank) layout.ranks.push_back(rank);
  }

  void add(unsigned rank, DType type, std::uint64_t elements) {
    layout.outputs.push_back({.name = names.emplace_back(fmt::format("t\"{}", names.size())),
                              .shape = {&lengths.emplace_back(elements), 1},
                              .dtype = type,
                              .rank = rank,
                              .bytes = bytes_of(type, elements)});
    for (char& c : contents.emplace_back(bytes_of(type, elements), '\0')) c = static_cast<char>(random());
  }

  [[nodiscard]] OutputRows piece(std::uint32_t output, std::uint64_t offset, std::uint64_t bytes) const {
    return {output, reinterpret_cast<const std::byte*>(contents[output].data()) + offset, 1, bytes, offset};
  }

  [[nodiscard]] std::vector<Tensor> tensors() const {
    std::vector<Tensor> all;
    all.reserve(contents.size());
    for (const std::string& bytes : contents) all.push_back({.crc32 = zlib_crc_of_text(bytes)});
    return all;
  }

  /// Reads every saved file, and gives how many there are.
  [[nodiscard]] std::size_t check_files() const {
    std::map<std::string, std::string> found;
    std::size_t files = 0;
    for (const auto& entry : std::filesystem::directory_iterator(options.save)) {
      if (entry.path().extension() != ".safetensors") continue;
      std::string bytes(entry.file_size(), '\0');
      File::open(entry.path(), Failure::system).read(0, std::as_writable_bytes(std::span(bytes)));
      std::uint64_t length = 0;
      std::memcpy(&length, bytes.data(), 8);
      CHECK((8 + length) % 4096 == 0);
      const Json header = parse_json(bytes.substr(8, length), "header", Failure::checkpoint);
      for (const Json& tensor : std::span(header.items).subspan(1)) {
        const std::uint64_t begin = *tensor.find("data_offsets")->items[0].as_unsigned();
        const std::uint64_t end = *tensor.find("data_offsets")->items[1].as_unsigned();
        const std::string& data = found[tensor.key] = bytes.substr(8 + length + begin, end - begin);
        CHECK(begin * 8 % bits_of(*dtype_named(tensor.find("dtype")->text)) == 0);
        CHECK(header.items[0].find("fst.crc32." + tensor.key)->text ==
              fmt::format("{:08x}", zlib_crc_of_text(data)));
      }
      ++files;
    }
    CHECK(found.size() == contents.size());
    for (std::size_t i = 0; i < contents.size(); ++i) CHECK((found[names[i]] == contents[i]));
    return files;
  }

  [[nodiscard]] std::string metadata(unsigned rank, unsigned part, std::string_view key) const {
    const Header header = read_header(root / "out" / SavedFile{rank, part}.file_name(), false);
    const auto entry = std::ranges::find(header.metadata, key, &MetadataEntry::name);
    return entry == header.metadata.end() ? "" : entry->value;
  }
};

}  // namespace

TEST_CASE("pieces written by many threads in any order make the saved tensors") {
  SaveCase save(3);
  for (const unsigned rank : {0U, 2U}) {
    for (unsigned i = 0; i < 120; ++i) {
      save.add(rank, std::array{DType::u8, DType::bf16, DType::f64, DType::f32}[i % 4],
               i % 17 == 0 ? 0 : save.random() % 999);
    }
  }
  std::vector<OutputRows> pieces;
  for (std::uint32_t output = 0; output < save.contents.size(); ++output) {
    for (std::uint64_t at = 0, size = save.contents[output].size(); at < size;
         at += pieces.back().row_bytes) {
      pieces.push_back(save.piece(output, at, std::min(size - at, 1 + (save.random() % 700))));
    }
  }
  std::ranges::shuffle(pieces, save.random);

  const auto saver = make_saver(save.catalog, save.layout, save.options, 7000);
  parallel_for(pieces.size(), 4, [&](std::size_t i, const std::stop_token&) { saver->write(pieces[i]); });
  CHECK_FALSE(std::filesystem::exists(save.options.save));
  CHECK(contains(saver->commit(save.tensors()), "3 ranks"));

  const std::size_t files = save.check_files();
  CHECK(files > 40);
  CHECK(save.metadata(1, 0, "fst.parts") == "1");
  CHECK(std::stoul(save.metadata(0, 5, "fst.parts")) + 1 + std::stoul(save.metadata(2, 0, "fst.parts")) ==
        files);
  CHECK(save.metadata(2, 7, "fst.part") == "7");
  CHECK(save.metadata(0, 0, "fst.rank_digest") == save.metadata(0, 5, "fst.rank_digest"));
  CHECK(save.metadata(0, 0, "fst.rank_digest") != save.metadata(2, 0, "fst.rank_digest"));
}

TEST_CASE("the chosen names are part of a saved set's identity, in any order") {
  SaveCase save(1);
  const auto id_with = [&](std::optional<std::vector<std::string>> names) {
    save.options.names = std::move(names);
    return SavedSet(save.catalog, save.layout, save.options, 1000).id();
  };
  using Names = std::vector<std::string>;
  CHECK(id_with(Names{"a", "b"}) == id_with(Names{"b", "a", "a"}));
  const std::set<std::string> ids = {id_with(std::nullopt), id_with(Names{}), id_with(Names{"a", "b"}),
                                     id_with(Names{"a", "c"}), id_with(Names{"ab"})};
  CHECK(ids.size() == 5);
}

TEST_CASE("strided rows land in their places, and what is never written is zero") {
  SaveCase save(1);
  save.add(0, DType::u8, 16);
  save.contents[0] = std::string("\0ab\0\0cd\0\0ef\0ghij", 16);
  const auto saver = make_saver(save.catalog, save.layout, save.options);
  saver->write({0, reinterpret_cast<const std::byte*>("abcdef"), 3, 2, 1, 4});
  saver->write({0, reinterpret_cast<const std::byte*>("ghij"), 2, 2, 12, 2});
  message_of(Failure::integrity,
             [&] { saver->write({0, reinterpret_cast<const std::byte*>("xy"), 1, 2, 15}); });
  saver->commit(save.tensors());
  CHECK(save.check_files() == 1);
}

TEST_CASE("bytes that differ from the load's checksum are not saved") {
  SaveCase save(1);
  save.add(0, DType::f32, 100);
  {
    const auto saver = make_saver(save.catalog, save.layout, save.options);
    saver->write(save.piece(0, 0, 396));
    CHECK(contains(message_of(Failure::integrity, [&] { saver->commit(save.tensors()); }), "t\"0"));
  }
  CHECK(std::distance(std::filesystem::directory_iterator(save.root), {}) == 1);
}

TEST_CASE("a save that the disk can't hold is refused before it starts") {
  SaveCase save(1);
  save.add(0, DType::u8, 1);
  save.layout.outputs[0].bytes = std::filesystem::space(save.root).capacity + GiB;
  CHECK(contains(message_of(Failure::system, [&] { make_saver(save.catalog, save.layout, save.options); }),
                 "free space"));
  CHECK(std::distance(std::filesystem::directory_iterator(save.root), {}) == 1);
}

TEST_CASE("a save in progress is not taken for abandoned") {
  SaveCase save(1);
  save.add(0, DType::u8, 9);
  const auto saver = make_saver(save.catalog, save.layout, save.options);
  saver->write(save.piece(0, 0, 9));
  CHECK(contains(message_of(Failure::usage, [&] { make_saver(save.catalog, save.layout, save.options); }),
                 "another process"));
  saver->commit(save.tensors());
  CHECK(save.check_files() == 1);
}

TEST_CASE("an index names the part of each tensor, and an adapter is never cut into parts") {
  for (const bool adapter : {false, true}) {
    SaveCase save(1);
    save.catalog.adapter = adapter;
    for (unsigned i = 0; i < 3; ++i) save.add(0, DType::u8, 600);
    const auto saver = make_saver(save.catalog, save.layout, save.options, 1000);
    for (unsigned i = 0; i < 3; ++i) saver->write(save.piece(i, 0, 600));
    saver->commit(save.tensors());
    const std::string entry = adapter ? "adapter_model.safetensors" : "model.safetensors.index.json";
    const Catalog saved = open_catalog({save.root / "out" / entry}, {});
    CHECK(saved.tensors.size() == 3);
    CHECK(saved.files.size() == (adapter ? 1 : 3));
  }
}

TEST_CASE("output that appears during a save still needs --force") {
  SaveCase save(1);
  const auto saver = make_saver(save.catalog, save.layout, save.options);
  std::filesystem::create_directory(save.options.save);
  const std::string path = save.root / "out" / SavedFile{}.file_name();
  replace_file(path, "theirs");
  CHECK(contains(message_of(Failure::usage, [&] { saver->commit({}); }), "--force"));
  CHECK(read_text_file(path, KiB, Failure::system) == "theirs");
}

TEST_CASE("long names start a new part before a header nears the format's limit") {
  const std::string name(3'000'000, 'n');
  Layout layout;
  layout.ranks = {0};
  layout.outputs.assign(2, {.name = name, .bytes = 1});
  CHECK(SavedSet({}, layout, {}, GiB).saved_files().size() == 2);
}

TEST_CASE("a packed file is the same in whichever order its rows come, and wherever they wait") {
  SaveCase save(1);
  constexpr std::uint64_t row_bytes = 3000;
  constexpr std::uint64_t rows = 1100;
  save.add(0, DType::u8, rows * row_bytes);
  save.options.pack = true;
  std::string& data = save.contents[0];
  for (std::size_t i = 0; i < data.size() / 2; ++i) data[i] &= 0x1f;
  const auto bytes = std::as_bytes(std::span(data));
  const SavedSet set(save.catalog, save.layout, save.options, UINT64_MAX);
  const std::string header = set.header(set.saved_files()[0], std::vector{zlib_crc_of_text(data)});
  const std::filesystem::path path = save.root / set.saved_files()[0].file_name();

  const auto in_order = make_packed_writer(set, save.layout, save.root, {});
  in_order->write(0, {0, 1, data.size(), data.size()}, bytes.data());
  CHECK(
      contains(message_of(Failure::integrity, [&] { in_order->finish(0, header, crc_extend(0, bytes) ^ 1); }),
               "disagree"));
  CHECK(in_order->finish(0, header, crc_extend(0, bytes)) < data.size());
  const std::string expected = read_text_file(path, UINT32_MAX, Failure::system);
  std::string unpacked(data.size(), '\0');
  open_catalog({path}, {}).open_data(0)->read(0, std::as_writable_bytes(std::span(unpacked)));
  CHECK((unpacked == data));

  std::vector<Extent> tiles;
  for (std::uint64_t row = 0; row < rows; row += 100) {
    for (std::uint64_t column = 0; column < row_bytes; column += 750)
      tiles.push_back({(row * row_bytes) + column, 100, 750, row_bytes});
  }
  for (const std::uint64_t memory_bytes : {0 * MiB, MiB, 16 * MiB}) {
    std::filesystem::remove(path);
    std::ranges::shuffle(tiles, save.random);
    const auto writer = make_packed_writer(set, save.layout, save.root, {.memory_bytes = memory_bytes});
    parallel_for(tiles.size(), 4, [&](std::size_t i, const std::stop_token&) {
      std::string tile;
      for (std::uint64_t row = 0; row < tiles[i].rows; ++row)
        tile += data.substr(tiles[i].offset + (row * row_bytes), tiles[i].row_bytes);
      writer->write(0, tiles[i], std::as_bytes(std::span(tile)).data());
    });
    writer->finish(0, header, crc_extend(0, bytes));
    CHECK((read_text_file(path, UINT32_MAX, Failure::system) == expected));
  }
}

}  // namespace fst::test
