// The other tests count on the simulated GPU to be as strict as a real one.
#include <unistd.h>

#include <array>
#include <cerrno>

#include "simulation/simulated_gpu.hpp"
#include "support/catch.hpp"

namespace fst::test {

TEST_CASE("only the simulated GPU's queues can reach its memory") {
  SimulatedGpu gpu({.id = {DeviceKind::cuda, 0}}, {});
  const auto memory = gpu.allocate(1);
  const std::byte sent{7};
  std::byte received{};
  const auto queue = gpu.make_queue();
  queue->upload(memory.get(), &sent, 1);
  queue->download(&received, memory.get(), 1);
  queue->finish();
  CHECK(received == sent);

  // The kernel reports an address that would fault, where reading it here would end the tests.
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  CHECK((write(ends[1], memory.get(), 1) == -1 && errno == EFAULT));
  for (const int end : ends) close(end);
}

}  // namespace fst::test
