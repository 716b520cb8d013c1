// CUDA's names for backends/gpu/vendor.hpp. The runtime is linked into the plug-in, and finds the driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <optional>

#include "fst/tensor.hpp"

#define GPU(name) cuda##name

namespace fst::gpu {

constexpr DeviceKind kind = DeviceKind::cuda;
constexpr const char* runtime_name = "CUDA";
constexpr const char* architecture_option = "FST_CUDA_ARCH";
/// The flags that pin a mapped file.
constexpr std::optional<unsigned> file_pinning = cudaHostRegisterReadOnly;
using Kernel = const void*;

/// Puts the thread's current device back. It goes through the driver, because cudaSetDevice(0) on a thread
/// that had no device would create a context on GPU 0.
class KeepCurrentDevice {
 public:
  KeepCurrentDevice();
  KeepCurrentDevice(const KeepCurrentDevice&) = delete;
  ~KeepCurrentDevice();

 private:
  CUcontext context_ = nullptr;
};

}  // namespace fst::gpu
