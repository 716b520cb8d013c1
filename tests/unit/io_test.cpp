#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <random>
#include <thread>

#include "io/mapping.hpp"
#include "support/catch.hpp"
#include "sys/copy.hpp"
#include "sys/fail.hpp"
#include "sys/numbers.hpp"

namespace fst::test {
namespace {

std::atomic<int> bus_errors_seen = 0;

/// A program's own SIGBUS handler, for a scope.
class OwnHandler {
 public:
  OwnHandler() : before_(std::signal(SIGBUS, count)) { bus_errors_seen = 0; }
  OwnHandler(const OwnHandler&) = delete;
  ~OwnHandler() { std::signal(SIGBUS, before_); }

  static bool is_installed() {
    struct sigaction current{};
    sigaction(SIGBUS, nullptr, &current);
    return current.sa_handler == count;
  }

 private:
  static void count(int /*signal*/) { ++bus_errors_seen; }

  void (*before_)(int);
};

}  // namespace

TEST_CASE("a copy past the cache writes its bytes and no others, at any size and alignment") {
  std::mt19937 random(1);
  std::vector<std::byte> source(300 * KiB);
  std::ranges::generate(source, [&] { return static_cast<std::byte>(1 + (random() % 255)); });
  for (int trial = 0; trial < 100; ++trial) {
    const std::size_t from = random() % 200;
    const std::size_t to = random() % 200;
    const std::size_t bytes = (trial % 9 * 32 * KiB) + (random() % 2 == 0 ? 0 : random() % 200);
    std::vector<std::byte> target(bytes + 400);
    std::vector<std::byte> expected = target;
    std::copy_n(source.data() + from, bytes, expected.data() + to);
    copy_past_cache(target.data() + to, source.data() + from, bytes);
    INFO(bytes << " bytes from " << from << " to " << to);
    CHECK(std::memcmp(target.data(), expected.data(), target.size()) == 0);
  }
}

TEST_CASE("touching a truncated mapping is an error, again and again, in a thread that blocks signals too") {
  const std::string path = std::filesystem::temp_directory_path() / fmt::format("fst-mapping-{}", getpid());
  const File written = File::open_for_writing(path);
  written.write(0, std::vector<std::byte>(MiB));
  const OpenFile file({path, written.identity(), 0});
  std::filesystem::resize_file(path, 100);
  unlink(path.c_str());

  std::vector<std::string> messages;
  std::jthread([&] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    const MappingGuard guard;
    for (const std::uint64_t offset : {99, 200'000, 300'000}) {
      try {
        guard.visit(file, [&](const volatile std::byte* start) {
          messages.emplace_back(start[offset] == std::byte{0} ? "zero" : "");
        });
      } catch (const Error& error) {
        messages.emplace_back(error.what());
      }
    }
  }).join();
  REQUIRE(messages.size() == 3);
  CHECK(messages[0] == "zero");
  CHECK(contains(messages[1], "ends before byte 200001"));
  CHECK(contains(messages[2], "ends before byte 300001"));
}

TEST_CASE("a program keeps its own SIGBUS handler") {
  SECTION("installed before a load") {
    const OwnHandler own;
    {
      const MappingGuard guard;
    }
    CHECK(OwnHandler::is_installed());
    const MappingGuard guard;
    raise(SIGBUS);
    CHECK(bus_errors_seen == 1);
  }
  SECTION("installed during one") {
    const OwnHandler restores;
    std::signal(SIGBUS, SIG_DFL);
    std::optional<MappingGuard> guard(std::in_place);
    const OwnHandler own;
    guard.reset();
    CHECK(OwnHandler::is_installed());
  }
}

}  // namespace fst::test
