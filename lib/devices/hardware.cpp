#include "devices/hardware.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "sys/text.hpp"

namespace fst {
namespace {

struct Vendor {
  unsigned pci_id;
  const char* node;  ///< through which its runtime reaches the driver
  std::vector<const char*> hiding_variables;
  const char* without_node;
  const char* without_access;
  const char* otherwise;
};

Vendor vendor_of(DeviceKind kind) {
  if (kind == DeviceKind::cuda) {
    return {0x10de,
            "/dev/nvidiactl",
            {"CUDA_VISIBLE_DEVICES"},
            "install NVIDIA's driver, or start the container with --gpus all",
            "join the group that owns it, or ask the scheduler for a GPU",
            "check that nvidia-smi lists the GPU, and that the driver is new enough for this CUDA"};
  }
  return {
      0x1002,
      "/dev/kfd",
      {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"},
      "load the amdgpu driver, or start the container with --device /dev/kfd --device /dev/dri",
      "join the groups render and video, and log in again",
      "check that rocminfo lists the GPU, and that this ROCm is new enough for it; ROCM_PATH names another"};
}

unsigned hexadecimal_in(const std::filesystem::path& file) {
  unsigned number = 0;
  std::ifstream(file) >> std::hex >> number;
  return number;
}

bool has_gpu_on_bus(unsigned pci_id) {
  constexpr unsigned display_controller = 0x03;
  constexpr unsigned accelerator = 0x12;  // as an MI300X calls itself
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/sys/bus/pci/devices", error), end; !error && entry != end;
       entry.increment(error)) {
    if (hexadecimal_in(entry->path() / "vendor") != pci_id) continue;
    const unsigned base_class = hexadecimal_in(entry->path() / "class") >> 16;
    if (base_class == display_controller || base_class == accelerator) return true;
  }
  return false;
}

}  // namespace

bool machine_has_gpu(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return false;
  const Vendor vendor = vendor_of(kind);
  // A sandbox may show the node and no bus, and a container the bus and no node.
  return access(vendor.node, F_OK) == 0 || has_gpu_on_bus(vendor.pci_id);
}

std::string how_to_reach_gpu(DeviceKind kind) {
  const Vendor vendor = vendor_of(kind);
  if (access(vendor.node, F_OK) != 0)
    return fmt::format("there is no {}, so {}", vendor.node, vendor.without_node);
  if (faccessat(AT_FDCWD, vendor.node, R_OK | W_OK, AT_EACCESS) != 0)
    return fmt::format("this user may not open {}, so {}", vendor.node, vendor.without_access);
  for (const char* name : vendor.hiding_variables) {
    if (const char* value = std::getenv(name))  // an empty one hides them all
      return fmt::format("{} is {}, which may hide the GPU; if it does not, {}", name, quote(value),
                         vendor.otherwise);
  }
  return vendor.otherwise;
}

}  // namespace fst
