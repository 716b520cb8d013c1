#pragma once

// Marks arithmetic that is written once, for the host and for GPU kernels.
#if defined(__CUDACC__) || defined(__HIP__)
#define FST_PORTABLE __host__ __device__ inline __attribute__((always_inline))
#else
#define FST_PORTABLE inline __attribute__((always_inline))
#endif
