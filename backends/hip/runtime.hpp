// HIP's names for backends/gpu/vendor.hpp.
#pragma once

#include <optional>

#include "backends/hip/api.hpp"
#include "fst/tensor.hpp"

#define GPU(name) hip::name

namespace fst::gpu {

constexpr DeviceKind kind = DeviceKind::rocm;
constexpr const char* runtime_name = "HIP";
constexpr const char* architecture_option = "FST_HIP_ARCHS";
/// Never: with a file's pages pinned, AMD's driver keeps suspending the GPU's queues.
constexpr std::optional<unsigned> file_pinning;
using Kernel = hip::Function_t;

/// Puts the thread's current device back. Before HIP 7 every call sets the thread's last error, so this one
/// also wipes the hipErrorNotReady of a query, which HIP 7 never records.
class KeepCurrentDevice {
 public:
  KeepCurrentDevice();
  KeepCurrentDevice(const KeepCurrentDevice&) = delete;
  ~KeepCurrentDevice();

 private:
  int device_ = 0;
};

}  // namespace fst::gpu
