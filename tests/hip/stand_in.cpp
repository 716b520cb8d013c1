// A libamdhip64 without a GPU. It is compiled against one version's real headers, so it shares no
// declaration with the plug-in, and it keeps each thread's last error as that version's source does.
//
//   STAND_IN_GPUS   the GPUs' targets, with commas between
//   STAND_IN_FAULT  "FUNCTION N": the Nth call of that function fails, and only that one
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

bool run_on_host(std::string_view name, unsigned blocks, unsigned threads, void** arguments);

/// Work is done at once, but every other query says that it isn't.
struct ihipStream_t {
  int device;
  std::atomic<unsigned> queries = 0;
};
struct ihipEvent_t : ihipStream_t {};
struct ihipModule_t {
  int device;
  std::string_view image;
};
struct ihipModuleSymbol_t {
  int device;
  std::string name;
};

namespace {

constexpr std::size_t total_bytes = std::size_t{192} << 30;

struct Allocation {
  std::size_t bytes;
  int device;
};

thread_local hipError_t last_error = hipSuccess;
thread_local int current = 0;
std::mutex mutex;
std::map<const char*, Allocation, std::greater<>> allocations;

std::string setting(const char* name) { return std::getenv(name) != nullptr ? std::getenv(name) : ""; }

const std::vector<std::string> gpus = [] {
  std::vector<std::string> targets;
  std::string list = setting("STAND_IN_GPUS");
  for (char* target = std::strtok(list.data(), ","); target != nullptr; target = std::strtok(nullptr, ","))
    targets.emplace_back(target);
  return targets;
}();

bool is_gpu(int device) { return device >= 0 && device < static_cast<int>(gpus.size()); }

hipError_t answer(const std::string& function, hipError_t status = hipSuccess) {
  static const std::string fault = setting("STAND_IN_FAULT");
  static std::atomic<int> calls = 0;
  if (fault.starts_with(function + " ") && fault == function + " " + std::to_string(++calls))
    status = hipErrorLaunchFailure;
  if (HIP_VERSION_MAJOR < 7 || (status != hipSuccess && status != hipErrorNotReady)) last_error = status;
  return status;
}

hipError_t valid_if(bool condition) { return condition ? hipSuccess : hipErrorInvalidValue; }
hipError_t query(ihipStream_t* work) { return work->queries++ % 2 == 0 ? hipErrorNotReady : hipSuccess; }

const Allocation* allocation_at(const void* address) {
  const std::lock_guard lock(mutex);
  const auto found = allocations.lower_bound(static_cast<const char*>(address));
  return found != allocations.end() && address < found->first + found->second.bytes ? &found->second
                                                                                    : nullptr;
}

/// Before HIP 7, an image within a mapped file makes the runtime open that file, by its name up to any space.
bool can_reopen_file_at(const void* image) {
  const auto address = reinterpret_cast<std::uintptr_t>(image);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::uintptr_t begin = 0, end = 0;
    char dash = 0;
    std::string skipped, inode, path;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> skipped >> skipped >> skipped >> inode >>
        path;
    if (address >= begin && address < end) return inode == "0" || std::ifstream(path).is_open();
  }
  return true;
}

}  // namespace

hipError_t hipGetLastError() {
  const hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

const char* hipGetErrorName(hipError_t error) {
  switch (error) {
    case hipErrorNoDevice: return "hipErrorNoDevice";
    case hipErrorLaunchFailure: return "hipErrorLaunchFailure";
    case hipErrorInvalidValue: return "hipErrorInvalidValue";
    default: return "hipErrorUnknown";
  }
}

const char* hipGetErrorString(hipError_t error) { return hipGetErrorName(error); }

hipError_t hipRuntimeGetVersion(int* version) {
  *version = HIP_VERSION;
  return answer(__func__);
}

hipError_t hipGetDeviceCount(int* count) {
  *count = static_cast<int>(gpus.size());
  return answer(__func__, gpus.empty() ? hipErrorNoDevice : hipSuccess);
}

hipError_t hipGetDevice(int* device) {
  *device = current;
  return answer(__func__);
}

hipError_t hipSetDevice(int device) {
  if (is_gpu(device)) current = device;
  return answer(__func__, is_gpu(device) ? hipSuccess : hipErrorInvalidDevice);
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  std::memset(properties, 'x', sizeof *properties);
  std::strcpy(properties->name, "Stand-in");
  std::strcpy(properties->gcnArchName, gpus.at(device).c_str());
  properties->totalGlobalMem = total_bytes;
  return answer("hipGetDeviceProperties");
}

hipError_t hipDeviceGetPCIBusId(char* text, int size, int device) {
  std::snprintf(text, size, "0000:%02x:00.0", device);
  return answer(__func__);
}

hipError_t hipMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = *total = total_bytes;
  return answer(__func__);
}

hipError_t hipMalloc(void** memory, std::size_t bytes) {
  if (bytes > total_bytes) return answer(__func__, hipErrorOutOfMemory);
  *memory = std::memset(std::aligned_alloc(256, (bytes + 255) / 256 * 256), 0xa5, bytes);
  const std::lock_guard lock(mutex);
  allocations[static_cast<char*>(*memory)] = {bytes, current};
  return answer(__func__);
}

hipError_t hipFree(void* memory) {
  const std::lock_guard lock(mutex);
  const bool known = allocations.erase(static_cast<char*>(memory)) == 1;
  if (known) std::free(memory);
  return answer(__func__, valid_if(known));
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* attributes, const void* address) {
  const Allocation* found = allocation_at(address);
  *attributes = {};
  if (found != nullptr) *attributes = {hipMemoryTypeDevice, found->device};
  return answer(__func__, valid_if(found != nullptr || HIP_VERSION_MAJOR >= 6));
}

hipError_t hipHostRegister(void*, std::size_t, unsigned flags) {
  return answer(__func__, valid_if(flags == hipHostRegisterPortable));
}

hipError_t hipHostUnregister(void*) { return answer(__func__); }

hipError_t hipMemcpyAsync(void* to, const void* from, std::size_t bytes, hipMemcpyKind kind, hipStream_t) {
  std::memcpy(to, from, bytes);
  return answer(__func__, valid_if(allocation_at(kind == hipMemcpyHostToDevice ? to : from) != nullptr));
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  *stream = new ihipStream_t{current};
  return answer(__func__, valid_if(flags == hipStreamNonBlocking));
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  delete stream;
  return answer(__func__);
}

hipError_t hipStreamQuery(hipStream_t stream) { return answer(__func__, query(stream)); }
hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t, unsigned) { return answer(__func__); }

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  *event = new ihipEvent_t{{current}};
  return answer(__func__, valid_if(flags == hipEventDisableTiming));
}

hipError_t hipEventDestroy(hipEvent_t event) {
  delete event;
  return answer(__func__);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return answer(__func__, valid_if(event->device == (stream != nullptr ? stream->device : current)));
}

hipError_t hipEventQuery(hipEvent_t event) { return answer(__func__, query(event)); }

/// Takes only a linked code object of version 5 for the current GPU. With another, a real runtime may crash.
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  constexpr unsigned char hsa_version_5 = 3;
  const auto* header = static_cast<const Elf64_Ehdr*>(image);
  const std::string_view bytes(static_cast<const char*>(image), header->e_shoff);
  const std::string& target = gpus.at(current);
  if (!bytes.starts_with(ELFMAG) || header->e_machine != EM_AMDGPU || header->e_type != ET_DYN ||
      header->e_ident[EI_ABIVERSION] != hsa_version_5 ||
      bytes.find("-" + target.substr(0, target.find(':'))) == std::string_view::npos) {
    std::abort();
  }
  if (HIP_VERSION_MAJOR < 7 && !can_reopen_file_at(image)) return answer(__func__, hipErrorFileNotFound);
  *module = new ihipModule_t{current, bytes};
  return answer(__func__);
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = new ihipModuleSymbol_t{module->device, name};
  const std::string descriptor = '\0' + std::string(name) + ".kd" + '\0';
  return answer(__func__, valid_if(module->image.find(descriptor) != std::string_view::npos));
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                                 hipStream_t stream, void** arguments, void** extra) {
  const std::lock_guard lock(mutex);
  const bool is_sound = function->device == current && stream->device == current &&
                        grid_y * grid_z * block_y * block_z == 1 && extra == nullptr;
  return answer(__func__, valid_if(is_sound && run_on_host(function->name, grid_x, block_x, arguments)));
}
