// nvcc has built in all that the kernels use. backends/hip/intrinsics.cuh gives AMD's GPUs the same.
#pragma once

namespace fst::gpu {

__device__ inline unsigned thread_index() { return threadIdx.x; }
__device__ inline unsigned block_index() { return blockIdx.x; }
__device__ inline void sync_block() { __syncthreads(); }

}  // namespace fst::gpu
