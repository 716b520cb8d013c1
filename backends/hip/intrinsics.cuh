// The little of HIP's language that the kernels use, spelled with clang's built-ins as ROCm's headers spell
// it. The kernels then need neither those headers nor ROCm's device libraries, which must match the compiler.
#pragma once

#if __clang_major__ < 17
#error "clang 17 or later is needed"
#endif

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))

namespace fst::gpu {

__device__ inline unsigned thread_index() { return __builtin_amdgcn_workitem_id_x(); }
__device__ inline unsigned block_index() { return __builtin_amdgcn_workgroup_id_x(); }

__device__ inline void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

template <class T>
__device__ void atomicAdd(T* total, T amount) {
  __hip_atomic_fetch_add(total, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

__device__ inline void atomicMax(unsigned* most, unsigned value) {
  __hip_atomic_fetch_max(most, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

__device__ inline void atomicXor(unsigned* sum, unsigned term) {
  __hip_atomic_fetch_xor(sum, term, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

__device__ inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }

}  // namespace fst::gpu
