#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "backends/gpu/vendor.hpp"
#include "backends/hip/code_objects.hpp"
#include "backends/hip/find_runtime.hpp"

namespace fst::gpu {
namespace {

struct Runtime {
  std::string path;
  hip::Revision revision;
  hip::PropertiesFunction* get_properties;
};

Runtime bind_runtime() {
  const HipLibrary library = open_hip_library();
  const auto bind = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library.handle, name));
    if (function != nullptr) return;
    throw Error(Failure::unavailable,
                "the HIP runtime " + library.path + " lacks " + name + "; use that of ROCm 6 or 7");
  };
#define FST_BIND(name, type) bind(hip::name, "hip" #name);
  FST_HIP_FUNCTIONS(FST_BIND)
#undef FST_BIND
  const bool is_new = dlsym(library.handle, hip::since_6.properties_function) != nullptr;
  Runtime bound{library.path, is_new ? hip::since_6 : hip::before_6, nullptr};
  bind(bound.get_properties, bound.revision.properties_function);
  return bound;
}

/// After a failure the next call looks again, since the program may have loaded a runtime by then.
const Runtime& runtime() {
  static const Runtime& bound = *new Runtime(bind_runtime());  // threads may outlive the exit handlers
  return bound;
}

hip::DeviceProp_t read_properties(int device) {
  hip::DeviceProp_t properties{};
  check(runtime().get_properties(&properties, device), "describe the GPU", Failure::unavailable);
  return properties;
}

/// Such as "gfx942:sramecc+:xnack-".
std::string target_of(const hip::DeviceProp_t& properties) {
  return &properties.bytes.at(runtime().revision.architecture_offset);
}

std::string_view processor_of(std::string_view target) { return target.substr(0, target.find(':')); }

/// Code that names no features runs with any.
bool runs_on(std::string_view built, std::string_view target) {
  if (processor_of(built) != processor_of(target)) return false;
  for (std::size_t at = built.find(':'); at != std::string_view::npos;) {
    const std::size_t next = built.find(':', at + 1);
    if (target.find(built.substr(at, next - at)) == std::string_view::npos) return false;
    at = next;
  }
  return true;
}

const CodeObject* code_for(const std::string& target) {
  const auto all = code_objects();
  const auto found =
      std::ranges::find_if(all, [&](const CodeObject& code) { return runs_on(code.target, target); });
  return found == all.end() ? nullptr : &*found;
}

}  // namespace

KeepCurrentDevice::KeepCurrentDevice() { succeeded(hip::GetDevice(&device_)); }
KeepCurrentDevice::~KeepCurrentDevice() { succeeded(hip::SetDevice(device_)); }

void load_runtime() { runtime(); }

std::string describe_runtime() {
  const std::string& path = runtime().path;
  int number = 0;
  if (!succeeded(hip::RuntimeGetVersion(&number))) return "HIP from " + path;
  return "HIP " + std::to_string(number / 10'000'000) + "." + std::to_string(number / 100'000 % 100) +
         " from " + path;
}

std::vector<std::string> built_architectures() {
  std::vector<std::string> names;
  for (const CodeObject& code : code_objects()) names.emplace_back(code.target);
  return names;
}

Properties properties_of(int device) {
  const hip::DeviceProp_t found = read_properties(device);
  const std::string target = target_of(found);
  Properties properties{found.bytes.data(), std::string(processor_of(target))};
  std::memcpy(&properties.total_bytes, &found.bytes.at(runtime().revision.total_memory_offset),
              sizeof properties.total_bytes);
  if (code_for(target) == nullptr) properties.unbuilt = no_kernels_for(properties.architecture);
  return properties;
}

bool is_memory_of(int device, const void* address) {
  hip::PointerAttribute_t found{};
  // HIP 5 takes an address that it doesn't know for an error.
  if (!succeeded(hip::PointerGetAttributes(&found, address))) return false;
  return found.isManaged != 0 ||
         (found.type == runtime().revision.memory_type_device && found.device == device);
}

Kernels load_kernels(int device) {
  const std::string target = target_of(read_properties(device));
  const CodeObject* code = code_for(target);
  if (code == nullptr) throw Error(Failure::unavailable, no_kernels_for(std::string(processor_of(target))));
  // Given an address within our file, HIP 6 opens that file again, and fails if its path has a space or it
  // has been removed. The copy lives as long as the module, which may point into it.
  const auto& image = *new std::vector<char>(code->begin, code->end);
  hip::Module_t module = nullptr;
  check(hip::ModuleLoadData(&module, image.data()),
        "load the kernels, for which " + describe_runtime() + " may be too old");
  Kernels kernels{};
  check(hip::ModuleGetFunction(&kernels.ops, module, "fst_ops"), "find the copy kernel");
  check(hip::ModuleGetFunction(&kernels.checksum, module, "fst_checksum"), "find the checksum kernel");
  check(hip::ModuleGetFunction(&kernels.unpack, module, "fst_unpack"), "find the unpacking kernel");
  return kernels;
}

hip::Error_t launch(Kernel kernel, unsigned blocks, void** arguments, hip::Stream_t stream) {
  return hip::ModuleLaunchKernel(kernel, blocks, 1, 1, block_threads, 1, 1, 0, stream, arguments, nullptr);
}

}  // namespace fst::gpu
