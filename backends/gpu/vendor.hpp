// All that differs between the CUDA and the HIP plug-in, which backends/cuda and backends/hip each define.
// GPU(Malloc) is cudaMalloc or hipMalloc.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/gpu/batch.hpp"
#include "fst/error.hpp"

#ifdef FST_HIP
#include "backends/hip/runtime.hpp"
#else
#include "backends/cuda/runtime.hpp"
#endif

namespace fst::gpu {

/// Comes before any other call. Throws Error (unavailable) with the reason and the remedy.
void load_runtime();

/// Its name and version, and its file if that is not part of the plug-in.
std::string describe_runtime();

std::vector<std::string> built_architectures();

/// The reason and the remedy, for a GPU that this build has no kernels for.
inline std::string no_kernels_for(const std::string& architecture) {
  std::string built;
  for (const std::string& each : built_architectures()) built += (built.empty() ? "" : ", ") + each;
  return "this build has no kernels for " + architecture + ", only for " + built +
         "; build fst again with -D" + architecture_option + "=" + architecture +
         " and a compiler that knows it";
}

struct Properties {
  std::string name;
  std::string architecture;  ///< "sm_90", "gfx942"
  std::size_t total_bytes = 0;
  std::string unbuilt;  ///< why this build has no kernels for it, and the remedy; empty if it has
};

Properties properties_of(int device);

bool is_memory_of(int device, const void* address);

struct Kernels {
  Kernel ops;
  Kernel checksum;
  Kernel unpack;
};

/// Loads them on this device, which must be current, for the life of the process.
Kernels load_kernels(int device);

/// Gives the status of this launch alone.
GPU(Error_t) launch(Kernel kernel, unsigned blocks, void** arguments, GPU(Stream_t) stream);

/// A runtime keeps each thread's last error, and HIP's is shared with the host program. So we judge each call
/// by its own status, and clear the last error only when a call of ours has just put it there. An error that
/// the host program left behind is then still there for it to find, and ours are not.
inline bool succeeded(GPU(Error_t) status) {
  if (status != GPU(Success)) static_cast<void>(GPU(GetLastError)());
  return status == GPU(Success);
}

inline void check(GPU(Error_t) status, std::string_view action, Failure failure = Failure::system) {
  if (succeeded(status)) return;
  const std::string name = GPU(GetErrorName)(status);
  const std::string text = GPU(GetErrorString)(status);
  throw Error(failure, std::string(runtime_name) + " could not " + std::string(action) + ": " +
                           (text == name ? name : text + " (" + name + ")"));
}

}  // namespace fst::gpu
