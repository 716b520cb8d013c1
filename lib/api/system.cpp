#include "fst/system.hpp"

#include "devices/devices.hpp"
#include "io/block_queue.hpp"
#include "io/gds_library.hpp"
#include "report/gds_mode.hpp"
#include "sys/machine.hpp"

namespace fst {
namespace {

BackendInfo describe_backend(DeviceKind kind) {
  BackendInfo info{.kind = kind};
  try {
    Backend& backend = backend_for(kind);
    for (int i = 0, count = backend.device_count(); i < count; ++i)
      info.devices.push_back(backend.describe(i));
  } catch (const Error& error) {
    info.unavailable = error.what();
  }
  return info;
}

EngineInfo describe_gds(const BackendInfo& cuda) {
  if (cuda.devices.empty()) return {Io::gds, "it needs an NVIDIA GPU", {}};
  try {
    open_devices({cuda.devices.front()});
    return {Io::gds, {}, std::string(describe_gds_mode(open_gds(DeviceKind::cuda).is_native()))};
  } catch (const Error& error) {
    return {Io::gds, error.what(), {}};
  }
}

}  // namespace

std::string_view version() { return FST_VERSION; }

SystemInfo describe_system() {
  const BackendInfo cuda = describe_backend(DeviceKind::cuda);
  return {usable_cpus(),
          {describe_backend(DeviceKind::cpu), cuda, describe_backend(DeviceKind::rocm)},
          {{Io::uring, why_no_uring(), {}}, {Io::pread, {}, {}}, {Io::mmap, {}, {}}, describe_gds(cuda)}};
}

}  // namespace fst
