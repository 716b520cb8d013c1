// All the code that runs on a GPU. nvcc compiles it for CUDA, and clang once for each AMD architecture.
#ifdef __HIP__
#include "backends/hip/intrinsics.cuh"
#else
#include "backends/cuda/intrinsics.cuh"
#endif

// The kernels rely on the intrinsics above.
#include "backends/gpu/checksum.cuh"
#include "backends/gpu/ops.cuh"
#include "backends/gpu/unpack.cuh"

#ifdef __CUDA_ARCH_LIST__
namespace fst::gpu {

/// Only nvcc knows what a value such as `native` stands for. 900 is sm_90, and a zero ends the list.
extern const int built_capabilities[] = {__CUDA_ARCH_LIST__, 0};

}  // namespace fst::gpu
#endif
