// Finding back ends, and choosing and opening devices.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/backend.hpp"
#include "sys/diagnostics.hpp"

namespace fst {

/// Loads its plug-in at the first call. Throws Error (unavailable) with the reason.
Backend& backend_for(DeviceKind kind);

/// Its devices, or the reason why it has none. Opens none of them.
BackendInfo describe_backend(DeviceKind kind);

struct DeviceChoice {
  std::vector<DeviceInfo> devices;  ///< a device named twice is here twice
  Diagnostics diagnostics;          ///< why `auto` took the CPU, or passed over a GPU
};

/// Resolves a --device value. Given a launcher's local rank, "auto" and a bare "cuda" or "rocm" mean all
/// GPUs, for the caller to pick one. Throws Error (usage) or (unavailable).
DeviceChoice choose_devices(const std::string& spec, bool has_local_rank);

/// Starts the runtime on each device, all at once. A device stays open for the life of the process.
std::vector<std::shared_ptr<Device>> open_devices(const std::vector<DeviceInfo>& devices);

}  // namespace fst
