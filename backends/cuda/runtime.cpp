#include <dlfcn.h>

#include "backends/gpu/vendor.hpp"

namespace fst::gpu {

// These are in kernels.cu. On the host, a kernel's address is the name by which the runtime knows it.
extern "C" void fst_ops(OpBatch);
extern "C" void fst_checksum(RegionBatch, const CrcPowers*);
extern "C" void fst_unpack(FrameBatch, const CrcPowers*);
extern const int built_capabilities[];

namespace {

struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);  // the runtime has found a device, so it is there
  decltype(&cuCtxGetCurrent) get = reinterpret_cast<decltype(get)>(dlsym(library, "cuCtxGetCurrent"));
  decltype(&cuCtxSetCurrent) set = reinterpret_cast<decltype(set)>(dlsym(library, "cuCtxSetCurrent"));
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

/// Machine code also runs on the later GPUs of its major version. The driver compiles PTX for any later one,
/// and nvcc adds PTX for every -arch but `native`.
bool may_run_on(int major, int minor) {
  const bool has_ptx = std::string_view(FST_CUDA_ARCH) != "native";
  for (const int* built = built_capabilities; *built != 0; ++built) {
    if (*built <= 100 * major + 10 * minor && (has_ptx || *built / 100 == major)) return true;
  }
  return false;
}

}  // namespace

KeepCurrentDevice::KeepCurrentDevice() { driver().get(&context_); }
KeepCurrentDevice::~KeepCurrentDevice() { driver().set(context_); }

void load_runtime() {}

std::string describe_runtime() {
  const auto version = [](int number) {
    return std::to_string(number / 1000) + "." + std::to_string(number % 1000 / 10);
  };
  int offered = 0;
  const bool has_driver = succeeded(cudaDriverGetVersion(&offered)) && offered != 0;
  return "CUDA " + version(CUDART_VERSION) +
         (has_driver ? " on a driver for " + version(offered) : " with no driver");
}

std::vector<std::string> built_architectures() {
  std::vector<std::string> names;
  for (const int* built = built_capabilities; *built != 0; ++built)
    names.push_back("sm_" + std::to_string(*built / 10));
  return names;
}

Properties properties_of(int device) {
  cudaDeviceProp found{};
  check(cudaGetDeviceProperties(&found, device), "describe the GPU", Failure::unavailable);
  const std::string architecture = "sm_" + std::to_string(found.major) + std::to_string(found.minor);
  return {found.name, architecture, found.totalGlobalMem,
          may_run_on(found.major, found.minor) ? "" : no_kernels_for(architecture)};
}

bool is_memory_of(int device, const void* address) {
  cudaPointerAttributes found{};
  if (!succeeded(cudaPointerGetAttributes(&found, address))) return false;
  return found.type == cudaMemoryTypeManaged ||
         (found.type == cudaMemoryTypeDevice && found.device == device);
}

Kernels load_kernels(int device) {
  const Kernels kernels{reinterpret_cast<Kernel>(&fst_ops), reinterpret_cast<Kernel>(&fst_checksum),
                        reinterpret_cast<Kernel>(&fst_unpack)};
  for (const Kernel kernel : {kernels.ops, kernels.checksum, kernels.unpack}) {
    cudaFuncAttributes ignored{};
    const cudaError_t status = cudaFuncGetAttributes(&ignored, kernel);
    // Only the driver knows whether it can compile this toolkit's PTX, and whether it is allowed to.
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion ||
        status == cudaErrorJitCompilerNotFound || status == cudaErrorJitCompilationDisabled) {
      succeeded(status);
      throw Error(Failure::unavailable, std::string(cudaGetErrorString(status)) + ": " +
                                            no_kernels_for(properties_of(device).architecture));
    }
    check(status, "load the kernels");
  }
  return kernels;
}

cudaError_t launch(Kernel kernel, unsigned blocks, void** arguments, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, dim3(blocks), dim3(block_threads), arguments, 0, stream);
}

}  // namespace fst::gpu
