#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "fst/options.hpp"
#include "fst/tensor.hpp"

namespace fst {

std::string_view version();

struct DeviceInfo {
  DeviceId id;
  std::string name;
  std::string architecture;  ///< "sm_90", "gfx942"; empty for the CPU
  std::string pci_address;
  std::uint64_t total_bytes = 0;
  std::string unavailable{};  ///< why this build can't use it, and the remedy; empty if it can
};

struct BackendInfo {
  DeviceKind kind = DeviceKind::cpu;
  std::string unavailable;  ///< the reason; empty if it works
  std::vector<DeviceInfo> devices;
  std::string runtime{};  ///< such as "HIP 7.1 from /opt/rocm/lib/libamdhip64.so.7"; empty if there is none
  std::vector<std::string> architectures{};  ///< those that this build has kernels for
};

struct EngineInfo {
  Io io = Io::automatic;
  std::string unavailable;  ///< the reason; empty if it works
  std::string detail;
};

/// What this machine offers, as `fst-load --info` shows it.
struct SystemInfo {
  unsigned cpus = 0;  ///< those that the process may really use
  std::vector<BackendInfo> backends;
  std::vector<EngineInfo> engines;
};

SystemInfo describe_system();
std::string to_json(const SystemInfo& info);
std::string to_text(const SystemInfo& info, bool color = false);

}  // namespace fst
