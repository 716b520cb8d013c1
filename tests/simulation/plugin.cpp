// Simulated GPUs as a plug-in, so that the real commands run their GPU path on any machine.
#include <fstream>

#include "simulation/simulated_gpu.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst::test {
namespace {

long setting(const char* name, long otherwise = 0) {
  return static_cast<long>(parse_unsigned(environment(name).value_or("")).value_or(otherwise));
}

std::optional<Conversion> op_setting(const char* name) {
  static const std::map<std::string, Conversion> ops = {{"copy", Conversion::none},
                                                        {"cast", Conversion::cast},
                                                        {"general_cast", Conversion::general_cast},
                                                        {"to_fnuz", Conversion::to_fnuz},
                                                        {"dequantize", Conversion::dequantize},
                                                        {"quantize", Conversion::quantize}};
  const auto value = environment(name);
  return value ? std::optional(ops.at(*value)) : std::nullopt;
}

/// Appends each change at once, since the commands may leave without running any destructor.
void log_memory(const char* kind, std::int64_t bytes) {
  if (const auto path = environment("FST_SIMULATED_MEMORY_LOG"))
    std::ofstream(*path, std::ios::app) << fmt::format("{} {}\n", kind, bytes);
}

void log_upload(int device, double begin, double end) {
  if (const auto path = environment("FST_SIMULATED_BUS_LOG"))
    std::ofstream(*path, std::ios::app) << fmt::format("{} {} {}\n", device, begin, end);
}

SimulatedBuses* simulated_buses() {
  using enum SimulatedBuses::Time;
  static const double rate = 1e6 * static_cast<double>(setting("FST_SIMULATED_BUS_MB_PER_S"));
  static SimulatedBuses buses(rate, setting("FST_SIMULATED_IMAGINED_TIME") != 0 ? imagined : real,
                              log_upload);
  return rate > 0 ? &buses : nullptr;
}

class SimulatedBackend final : public Backend {
 public:
  int device_count() override { return static_cast<int>(setting("FST_SIMULATED_DEVICES", 4)); }

  DeviceInfo describe(int index) override {
    return {{DeviceKind::cuda, index},
            "simulated GPU",
            environment("FST_SIMULATED_ARCH").value_or("sm_90"),
            "",
            0};
  }

  std::shared_ptr<Device> open(int index) override {
    const bool faulty = setting("FST_SIMULATED_FAULTY_DEVICE", index) == index;
    if (faulty && setting("FST_SIMULATED_RESERVED") != 0) fail(Failure::unavailable, "it is reserved");
    DeviceFaults faults;
    faults.flipped_upload = setting("FST_SIMULATED_FLIPPED_UPLOAD");
    faults.flipped_kernel = setting("FST_SIMULATED_FLIPPED_KERNEL");
    faults.failed_allocation = setting("FST_SIMULATED_FAILED_ALLOCATION");
    faults.free_bytes = setting("FST_SIMULATED_FREE_BYTES", static_cast<long>(faults.free_bytes));
    faults.wrong_op = op_setting("FST_SIMULATED_WRONG_OP");
    faults.crashing_op = op_setting("FST_SIMULATED_CRASHING_OP");
    faults.hanging_op = op_setting("FST_SIMULATED_HANGING_OP");
    return std::make_shared<SimulatedGpu>(describe(index), faulty ? faults : DeviceFaults{}, log_memory,
                                          simulated_buses());
  }
};

}  // namespace
}  // namespace fst::test

fst::Backend* fst_backend(int abi_version) {
  static fst::test::SimulatedBackend backend;
  return abi_version == fst::backend_abi_version ? &backend : nullptr;
}
