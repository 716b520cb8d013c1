// All that differs between the CUDA and the HIP plug-in. GPU(Malloc) is cudaMalloc or hipMalloc.
#pragma once

#include <string>

#include "fst/tensor.hpp"

#ifdef FST_HIP

#ifdef __HIP__
#include <hip/hip_runtime.h>
#else
#include <hip/hip_runtime_api.h>
#endif

#define GPU(name) hip##name

namespace fst::gpu {

constexpr DeviceKind kind = DeviceKind::rocm;
constexpr const char* runtime_name = "HIP";
using Properties = hipDeviceProp_t;

/// "gfx942" of "gfx942:sramecc+:xnack-".
inline std::string architecture_of(const Properties& properties) {
  const std::string name = properties.gcnArchName;
  return name.substr(0, name.find(':'));
}

inline bool is_memory_of(int device, const void* address) {
  hipPointerAttribute_t found{};
  if (hipPointerGetAttributes(&found, address) != hipSuccess) return false;
#if HIP_VERSION_MAJOR >= 6
  const hipMemoryType type = found.type;
#else
  const hipMemoryType type = found.memoryType;
#endif
  return found.isManaged != 0 || (type == hipMemoryTypeDevice && found.device == device);
}

#ifdef __HIP__
/// __syncthreads, spelled out because HIP 5's headers call a function that later device libraries lack.
__device__ inline void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
#endif

/// Puts the thread's current device back.
class KeepCurrentDevice {
 public:
  KeepCurrentDevice() { static_cast<void>(hipGetDevice(&device_)); }
  KeepCurrentDevice(const KeepCurrentDevice&) = delete;
  ~KeepCurrentDevice() { static_cast<void>(hipSetDevice(device_)); }

 private:
  int device_ = 0;
};

}  // namespace fst::gpu

#else

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#define GPU(name) cuda##name

namespace fst::gpu {

constexpr DeviceKind kind = DeviceKind::cuda;
constexpr const char* runtime_name = "CUDA";
using Properties = cudaDeviceProp;

inline std::string architecture_of(const Properties& properties) {
  return "sm_" + std::to_string(properties.major) + std::to_string(properties.minor);
}

inline bool is_memory_of(int device, const void* address) {
  cudaPointerAttributes found{};
  if (cudaPointerGetAttributes(&found, address) != cudaSuccess) return false;
  return found.type == cudaMemoryTypeManaged ||
         (found.type == cudaMemoryTypeDevice && found.device == device);
}

#ifdef __CUDACC__
__device__ inline void sync_block() { __syncthreads(); }
#endif

/// Puts the thread's current device back. It goes through the driver, because cudaSetDevice(0) on a thread
/// that had no device would create a context on GPU 0.
class KeepCurrentDevice {
 public:
  KeepCurrentDevice() { driver().get(&context_); }
  KeepCurrentDevice(const KeepCurrentDevice&) = delete;
  ~KeepCurrentDevice() { driver().set(context_); }

 private:
  struct Driver {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);  // the runtime has found a device, so it is there
    decltype(&cuCtxGetCurrent) get = reinterpret_cast<decltype(get)>(dlsym(library, "cuCtxGetCurrent"));
    decltype(&cuCtxSetCurrent) set = reinterpret_cast<decltype(set)>(dlsym(library, "cuCtxSetCurrent"));
  };
  static const Driver& driver() {
    static const Driver functions;
    return functions;
  }

  CUcontext context_ = nullptr;
};

}  // namespace fst::gpu

#endif
