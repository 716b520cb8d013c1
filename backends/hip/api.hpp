// The part of HIP's interface that we use, without the prefix: hip::Malloc is hipMalloc. It is declared here,
// and not taken from one version's headers, so that one plug-in serves HIP 5, 6 and 7 and links none of them.
// tests/hip/check_api.cpp compares every line with the real headers of each.
#pragma once

#include <array>
#include <cstddef>

struct ihipEvent_t;
struct ihipModule_t;
struct ihipModuleSymbol_t;
struct ihipStream_t;

namespace fst::gpu::hip {

using Event_t = ihipEvent_t*;
using Function_t = ihipModuleSymbol_t*;
using Module_t = ihipModule_t*;
using Stream_t = ihipStream_t*;

enum Error_t : unsigned { Success = 0, ErrorNoDevice = 100, ErrorNotReady = 600 };
enum MemcpyKind : unsigned { MemcpyHostToDevice = 1, MemcpyDeviceToHost = 2 };

constexpr unsigned EventDisableTiming = 2;
constexpr unsigned HostRegisterPortable = 1;
constexpr unsigned StreamNonBlocking = 1;

struct PointerAttribute_t {
  unsigned type;
  int device;
  void* devicePointer;
  void* hostPointer;
  int isManaged;
  unsigned allocationFlags;
};

/// hipDeviceProp_t, of which we read three fields.
struct alignas(8) DeviceProp_t {
  std::array<char, 1472> bytes;
};

/// What HIP 6 changed. A runtime that has the newer function has the newer values.
struct Revision {
  const char* properties_function;
  std::size_t total_memory_offset;  ///< in DeviceProp_t, which starts with the GPU's name
  std::size_t architecture_offset;
  unsigned memory_type_device;
};
constexpr Revision before_6{"hipGetDeviceProperties", 256, 396, 1};
constexpr Revision since_6{"hipGetDevicePropertiesR0600", 288, 1160, 2};

using PropertiesFunction = Error_t(DeviceProp_t*, int);

/// Calls F(name, type) for each function that all versions share.
#define FST_HIP_FUNCTIONS(F)                                                                            \
  F(DeviceGetPCIBusId, Error_t(char*, int, int))                                                        \
  F(EventCreateWithFlags, Error_t(Event_t*, unsigned))                                                  \
  F(EventDestroy, Error_t(Event_t))                                                                     \
  F(EventQuery, Error_t(Event_t))                                                                       \
  F(EventRecord, Error_t(Event_t, Stream_t))                                                            \
  F(Free, Error_t(void*))                                                                               \
  F(GetDevice, Error_t(int*))                                                                           \
  F(GetDeviceCount, Error_t(int*))                                                                      \
  F(GetErrorName, const char*(Error_t))                                                                 \
  F(GetErrorString, const char*(Error_t))                                                               \
  F(GetLastError, Error_t())                                                                            \
  F(HostRegister, Error_t(void*, std::size_t, unsigned))                                                \
  F(HostUnregister, Error_t(void*))                                                                     \
  F(Malloc, Error_t(void**, std::size_t))                                                               \
  F(MemGetInfo, Error_t(std::size_t*, std::size_t*))                                                    \
  F(MemcpyAsync, Error_t(void*, const void*, std::size_t, MemcpyKind, Stream_t))                        \
  F(ModuleGetFunction, Error_t(Function_t*, Module_t, const char*))                                     \
  F(ModuleLaunchKernel, Error_t(Function_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
                                unsigned, Stream_t, void**, void**))                                    \
  F(ModuleLoadData, Error_t(Module_t*, const void*))                                                    \
  F(PointerGetAttributes, Error_t(PointerAttribute_t*, const void*))                                    \
  F(RuntimeGetVersion, Error_t(int*))                                                                   \
  F(SetDevice, Error_t(int))                                                                            \
  F(StreamCreateWithFlags, Error_t(Stream_t*, unsigned))                                                \
  F(StreamDestroy, Error_t(Stream_t))                                                                   \
  F(StreamQuery, Error_t(Stream_t))                                                                     \
  F(StreamWaitEvent, Error_t(Stream_t, Event_t, unsigned))

template <class Function>
using Pointer = Function*;

// Null until load_runtime() has returned.
#define FST_DECLARE(name, type) inline Pointer<type> name = nullptr;
FST_HIP_FUNCTIONS(FST_DECLARE)
#undef FST_DECLARE

}  // namespace fst::gpu::hip
