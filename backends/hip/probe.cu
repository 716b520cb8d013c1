// Toolchain.cmake compiles this for each architecture, to learn what a compiler and its linker can build.
#include "backends/hip/intrinsics.cuh"

extern "C" __global__ void probe(double* total) {
  fst::gpu::sync_block();
  fst::gpu::atomicAdd(total + fst::gpu::thread_index(), 1.0);
}
