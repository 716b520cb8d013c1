#include "devices/devices.hpp"

#include <map>
#include <mutex>
#include <numeric>

#include "backends/host/host_backend.hpp"
#include "devices/hardware.hpp"
#include "devices/plugin.hpp"
#include "sys/fail.hpp"
#include "sys/parallel.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// A schedule has one bit for each device.
constexpr unsigned device_limit = 64;

Backend& load_backend(const std::string& file_name) {
  Backend* backend =
      open_plugin(file_name).function<decltype(fst_backend)>("fst_backend")(backend_abi_version);
  if (backend == nullptr)
    fail(Failure::unavailable, "{} belongs to another version of fst; install fst again", file_name);
  return *backend;
}

[[noreturn]] void fail_device_spec(const std::string& spec) {
  fail(Failure::usage, "--device cannot be {}: give auto, cpu, cuda, cuda:1, cuda:0,1, rocm or rocm:all.",
       quote(spec));
}

std::optional<DeviceKind> device_kind_named(std::string_view word) {
  if (word == "cpu" || word == "host") return DeviceKind::cpu;
  if (word == "cuda" || word == "nvidia") return DeviceKind::cuda;
  if (word == "rocm" || word == "hip" || word == "amd") return DeviceKind::rocm;
  return std::nullopt;
}

/// Throws Error (unavailable) with the reason and, if the machine has such a GPU, the remedy.
unsigned count_devices(DeviceKind kind) {
  Backend& backend = backend_for(kind);
  std::string runtime;
  try {
    runtime = backend.runtime();
    return static_cast<unsigned>(backend.device_count());
  } catch (const Error& error) {
    std::string reason = error.what();
    if (!runtime.empty()) reason += ", using " + runtime;
    if (!runtime.empty() && machine_has_gpu(kind)) reason += "; " + how_to_reach_gpu(kind);
    fail(Failure::unavailable, "{}", printable(reason));
  }
}

/// No indices means all devices.
std::vector<DeviceInfo> describe_devices(DeviceKind kind, std::vector<std::uint64_t> indices) {
  Backend& backend = backend_for(kind);
  const auto count = count_devices(kind);
  if (indices.empty()) {
    indices.resize(count);
    std::iota(indices.begin(), indices.end(), 0);
  }
  std::vector<DeviceInfo> devices;
  for (const std::uint64_t index : indices) {
    if (index >= count)
      fail(Failure::unavailable, "this process sees {}", format_count(count, "such device"));
    devices.push_back(backend.describe(static_cast<int>(index)));
  }
  return devices;
}

/// The first GPU that we can use, or all that we can of one vendor's. Warns of each that it passes over.
DeviceChoice choose_automatically(bool wants_all) {
  DeviceChoice choice;
  std::vector<std::string> obstacles;
  for (const DeviceKind kind : {DeviceKind::cuda, DeviceKind::rocm}) {
    unsigned count = 0;
    try {
      count = count_devices(kind);
      for (unsigned i = 0; i < count && (wants_all || choice.devices.empty()); ++i) {
        DeviceInfo device = backend_for(kind).describe(static_cast<int>(i));
        if (device.unavailable.empty())
          choice.devices.push_back(std::move(device));
        else
          obstacles.push_back(fmt::format("{} cannot be used: {}.", name_of(device.id), device.unavailable));
      }
    } catch (const Error& error) {
      if (count > 0 || machine_has_gpu(kind)) {
        obstacles.push_back(fmt::format("This machine has an {} GPU that cannot be used: {}.",
                                        kind == DeviceKind::cuda ? "NVIDIA" : "AMD", error.what()));
      }
    }
    if (!choice.devices.empty()) break;
  }
  const bool takes_cpu = choice.devices.empty();
  if (takes_cpu) choice.devices = describe_devices(DeviceKind::cpu, {});
  if (!obstacles.empty()) {
    // Eight GPUs of one kind would give the same reason eight times.
    choice.diagnostics.warn(
        "gpu-unusable",
        fmt::format("{}{} {}", obstacles.front(), obstacles.size() > 1 ? " " + obstacles.back() : "",
                    takes_cpu ? "So the device is the CPU; --device cpu chooses it without this warning."
                              : "So another GPU is taken; --info lists them all."));
  } else if (takes_cpu) {
    choice.diagnostics.note("no-gpu", "No GPU was found, so the device is the CPU; --info says why.");
  }
  return choice;
}

}  // namespace

Backend& backend_for(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return host_backend();
  return load_backend(kind == DeviceKind::cuda ? "libfst_cuda.so" : "libfst_hip.so");
}

BackendInfo describe_backend(DeviceKind kind) {
  BackendInfo info{.kind = kind};
  try {
    info.architectures = backend_for(kind).architectures();
    info.runtime = printable(backend_for(kind).runtime());
    info.devices = describe_devices(kind, {});
  } catch (const Error& error) {
    info.unavailable = printable(error.what());
  }
  return info;
}

DeviceChoice choose_devices(const std::string& spec, bool has_local_rank) {
  const std::string text = lower(trim(spec));
  if (text == "auto") return choose_automatically(has_local_rank);

  const std::size_t colon = text.find(':');
  const auto kind = device_kind_named(trim(text.substr(0, colon)));
  if (!kind) fail_device_spec(spec);
  std::vector<std::uint64_t> indices;
  if (colon == std::string::npos) {
    if (!has_local_rank) indices = {0};
  } else if (const std::string list = text.substr(colon + 1); trim(list) != "all") {
    for (const std::string_view item : split(list, ',')) {
      const auto fields = split(item, ':');  // "cuda:0,cuda:1" is understood too
      const auto index = parse_unsigned(trim(fields.back()));
      if (!index || fields.size() > 2) fail_device_spec(spec);
      if (fields.size() == 2 && device_kind_named(trim(fields.front())) != kind) fail_device_spec(spec);
      indices.push_back(*index);
    }
  }
  if (indices.size() > device_limit)
    fail(Failure::usage, "--device names more than the limit of {} devices.", device_limit);
  try {
    return {describe_devices(*kind, indices), {}};
  } catch (const Error& error) {
    fail(Failure::unavailable,
         "device {} is not available: {}. --info lists the devices; --device cpu needs none.",
         printable(text), error.what());
  }
}

std::vector<std::shared_ptr<Device>> open_devices(const std::vector<DeviceInfo>& devices) {
  // The host has nothing to start, so a forked child can load to it whichever locks it inherited.
  if (!devices.empty() && devices.front().id.kind == DeviceKind::cpu)
    return std::vector(devices.size(), host_backend().open(0));
  for (const DeviceInfo& device : devices) {
    if (!device.unavailable.empty())
      fail(Failure::unavailable, "device {} cannot be used: {}.", name_of(device.id), device.unavailable);
  }
  struct Entry {
    std::mutex mutex;
    std::shared_ptr<Device> device;
  };
  static std::mutex mutex;
  // Never destroyed: at exit the runtime may be gone first.
  static auto& entries = *new std::map<std::pair<DeviceKind, int>, Entry>;
  std::vector<std::shared_ptr<Device>> opened(devices.size());
  parallel_for(devices.size(), devices.size(), [&](std::size_t i, const std::stop_token&) {
    const DeviceId id = devices[i].id;
    std::unique_lock map_lock(mutex);
    Entry& entry = entries[{id.kind, id.index}];
    map_lock.unlock();
    const std::lock_guard lock(entry.mutex);
    try {
      if (!entry.device) entry.device = backend_for(id.kind).open(id.index);
    } catch (const Error& error) {
      fail(error.failure(), "device {} ({}) cannot be used: {}. Check that it is not full or reserved.",
           name_of(id), devices[i].architecture, error.what());
    }
    opened[i] = entry.device;
  });
  return opened;
}

}  // namespace fst
