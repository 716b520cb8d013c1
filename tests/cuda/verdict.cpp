// Prints what the CUDA plug-in's own source says of a GPU, in a build for sm_80 and sm_90. CUDA's runtime is
// linked into the real plug-in, so no stand-in can take its place there.
//
// Usage: verdict ARCH_OPTION MAJOR MINOR
#include <cstdio>
#include <cstdlib>

namespace {
char** words = nullptr;
}

#define FST_CUDA_ARCH words[1]
#include "backends/cuda/runtime.cpp"

const int fst::gpu::built_capabilities[] = {800, 900, 0};

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  properties->major = std::atoi(words[2]);
  properties->minor = std::atoi(words[3]);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t) { return ""; }
const char* cudaGetErrorString(cudaError_t) { return ""; }

int main(int, char** arguments) {
  words = arguments;
  std::fputs(fst::gpu::properties_of(0).unbuilt.c_str(), stdout);
}
