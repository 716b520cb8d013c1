#include "fst/system.hpp"

#include "devices/devices.hpp"
#include "io/block_queue.hpp"
#include "io/gds_library.hpp"
#include "report/gds_mode.hpp"
#include "sys/machine.hpp"

namespace fst {
namespace {

EngineInfo describe_gds(const BackendInfo& gpus) {
  if (gpus.devices.empty()) return {Io::gds, "it needs a GPU", {}};
  try {
    open_devices({gpus.devices.front()});
    return {Io::gds, {}, std::string(describe_gds_mode(gpus.kind, open_gds(gpus.kind).is_native()))};
  } catch (const Error& error) {
    return {Io::gds, error.what(), {}};
  }
}

}  // namespace

std::string_view version() { return FST_VERSION; }

SystemInfo describe_system() {
  const BackendInfo cuda = describe_backend(DeviceKind::cuda);
  const BackendInfo rocm = describe_backend(DeviceKind::rocm);
  const EngineInfo gds = describe_gds(cuda.devices.empty() ? rocm : cuda);
  return {usable_cpus(),
          {describe_backend(DeviceKind::cpu), cuda, rocm},
          {{Io::uring, why_no_uring(), {}}, {Io::pread, {}, {}}, {Io::mmap, {}, {}}, gds}};
}

}  // namespace fst
