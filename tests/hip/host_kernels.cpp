// The GPU kernels' own source, compiled for the host, for the stand-in runtime to launch. A block's threads
// are coroutines that take turns from one barrier to the next.
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <functional>
#include <string_view>
#include <vector>

#include "backends/gpu/batch.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)
// NOLINTEND(bugprone-reserved-identifier)

namespace fst::gpu {
namespace {

struct Coroutine {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(64 << 10);
  bool ended = false;
};

std::array<Coroutine, block_threads> coroutines;
ucontext_t scheduler;
unsigned running_thread = 0;
unsigned running_block = 0;
std::function<void()> running_kernel;

unsigned thread_index() { return running_thread; }
unsigned block_index() { return running_block; }
void sync_block() { swapcontext(&coroutines.at(running_thread).context, &scheduler); }

using std::max;
void atomicAdd(auto* total, auto amount) { *total += amount; }
void atomicMax(unsigned* most, unsigned value) { *most = max(*most, value); }
void atomicXor(unsigned* sum, unsigned term) { *sum ^= term; }

void run_block() {
  const auto run_thread = [] {
    running_kernel();
    coroutines.at(running_thread).ended = true;
  };
  for (Coroutine& thread : coroutines) {
    getcontext(&thread.context);
    thread.context.uc_stack = {.ss_sp = thread.stack.data(), .ss_size = thread.stack.size()};
    thread.context.uc_link = &scheduler;
    thread.ended = false;
    makecontext(&thread.context, run_thread, 0);
  }
  while (!std::ranges::all_of(coroutines, &Coroutine::ended)) {
    for (running_thread = 0; running_thread < block_threads; ++running_thread) {
      if (!coroutines.at(running_thread).ended)
        swapcontext(&scheduler, &coroutines.at(running_thread).context);
    }
  }
}

}  // namespace
}  // namespace fst::gpu

#include "backends/gpu/checksum.cuh"
#include "backends/gpu/ops.cuh"
#include "backends/gpu/unpack.cuh"

/// One thread may call it at a time. False if there is no such kernel, or it has no such blocks.
bool run_on_host(std::string_view name, unsigned blocks, unsigned threads, void** arguments) {
  using namespace fst::gpu;
  if (name == "fst_ops") {
    running_kernel = [=] { fst_ops(*static_cast<const OpBatch*>(arguments[0])); };
  } else if (name == "fst_checksum") {
    running_kernel = [=] {
      fst_checksum(*static_cast<const RegionBatch*>(arguments[0]),
                   *static_cast<const fst::CrcPowers**>(arguments[1]));
    };
  } else if (name == "fst_unpack") {
    running_kernel = [=] {
      fst_unpack(*static_cast<const FrameBatch*>(arguments[0]),
                 *static_cast<const fst::CrcPowers**>(arguments[1]));
    };
  } else {
    return false;
  }
  if (blocks == 0 || threads != block_threads) return false;
  for (running_block = 0; running_block < blocks; ++running_block) run_block();
  return true;
}
