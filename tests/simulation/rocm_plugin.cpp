// Two simulated GPUs as the plug-in for ROCm, for the tests of hipFile.
#include "simulation/simulated_gpu.hpp"

namespace fst::test {
namespace {

class SimulatedRocm final : public Backend {
 public:
  int device_count() override { return 2; }
  DeviceInfo describe(int index) override {
    return {{DeviceKind::rocm, index}, "simulated GPU", "gfx942", "", 0};
  }
  std::shared_ptr<Device> open(int index) override {
    return std::make_shared<SimulatedGpu>(describe(index), DeviceFaults{});
  }
};

}  // namespace
}  // namespace fst::test

fst::Backend* fst_backend(int abi_version) {
  static fst::test::SimulatedRocm backend;
  return abi_version == fst::backend_abi_version ? &backend : nullptr;
}
