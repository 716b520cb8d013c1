// io_uring and pread, against the bytes that the test wrote.
#include "io/block_queue.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <random>
#include <set>
#include <thread>

#include "backends/host/host_backend.hpp"
#include "support/catch.hpp"
#include "support/temporary_folder.hpp"

namespace fst::test {
namespace {

struct WrittenFile {
  explicit WrittenFile(std::size_t size) : bytes(size) {
    if (const std::string reason = why_no_uring(); !reason.empty()) skip_all(reason);
    std::mt19937 random(7);
    std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
    const File written = File::open_for_writing(path);
    written.write(0, bytes);
    file.emplace(SourceFile{path, written.identity()});
  }

  TemporaryFolder folder;
  std::string path = folder.root / "random";
  std::vector<std::byte> bytes;
  std::optional<OpenFile> file;
};

}  // namespace

// CTest runs these apart from the rest, and reports them as skipped where io_uring is forbidden.
TEST_CASE("a block queue completes each read once, with its own tag and bytes", "[uring]") {
  constexpr unsigned depth = 8;
  constexpr std::uint64_t block = 16 * KiB;
  WrittenFile random((40 * block) + 100);
  const auto queue = make_block_queue(GENERATE(Io::uring, Io::pread), depth);
  const auto memory = map_host_memory(depth * block);
  const int buffered = random.file->file().descriptor();
  const int direct = random.file->direct_descriptor();

  for (std::uint64_t first = 1; first <= 40; first += depth) {
    for (unsigned tag = 0; tag < depth; ++tag) {
      const int descriptor = tag % 2 == 0 && direct >= 0 ? direct : buffered;
      queue->submit(
          {&*random.file, descriptor, (first + tag) * block, {memory.get() + (tag * block), block}, tag});
    }
    std::set<unsigned> tags;
    for (unsigned i = 0; i < depth; ++i) {
      const auto [tag, result] = queue->reap();
      REQUIRE(result == (first + tag == 40 ? 100 : std::int64_t{block}));  // the file ends in the last block
      CHECK(std::memcmp(memory.get() + (tag * block), &random.bytes[(first + tag) * block], result) == 0);
      tags.insert(tag);
    }
    CHECK(tags.size() == depth);
  }
}

TEST_CASE("a block queue gives 0 at the end of a file and minus the errno of a failed read", "[uring]") {
  WrittenFile random(100);
  const auto queue = make_block_queue(GENERATE(Io::uring, Io::pread), 1);
  std::array<std::byte, 10> into{};
  queue->submit({&*random.file, random.file->file().descriptor(), 100, into, 3});
  CHECK(queue->reap().result == 0);
  const File folder(open(random.folder.root.c_str(), O_RDONLY), "folder");
  queue->submit({&*random.file, folder.descriptor(), 0, into, 4});
  const Completion failed = queue->reap();
  CHECK(failed.tag == 4);
  CHECK(failed.result == -EISDIR);
}

TEST_CASE("an io_uring queue reads in the background, and its end waits for that", "[uring]") {
  WrittenFile random(100);
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const File reading(ends[0], "pipe");
  const File writing(ends[1], "pipe");
  std::array<std::byte, 1> into{};
  auto queue = make_uring_queue(1);
  CHECK(queue->is_asynchronous());
  queue->submit({&*random.file, reading.descriptor(), 0, into, 0});  // it returns though the pipe is empty
  const std::jthread late([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    [[maybe_unused]] const ssize_t written = write(writing.descriptor(), "x", 1);
  });
  queue.reset();
  CHECK(into[0] == std::byte{'x'});
}

}  // namespace fst::test
