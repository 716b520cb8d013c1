// Compiles only if backends/hip/api.hpp agrees with the real headers on the include path.
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>
#if HIP_VERSION_MAJOR >= 6
#include <hip/hip_deprecated.h>
#endif

#include <string_view>
#include <type_traits>

#include "backends/hip/api.hpp"

namespace fst::gpu::hip {
namespace {

/// A type of ours as HIP spells it. The assertions further down compare the four that differ.
template <class T>
struct Theirs : std::type_identity<T> {};
template <>
struct Theirs<Error_t> : std::type_identity<hipError_t> {};
template <>
struct Theirs<MemcpyKind> : std::type_identity<hipMemcpyKind> {};
template <>
struct Theirs<PointerAttribute_t*> : std::type_identity<hipPointerAttribute_t*> {};
template <>
struct Theirs<DeviceProp_t*> : std::type_identity<hipDeviceProp_t*> {};
template <class Result, class... Arguments>
struct Theirs<Result(Arguments...)>
    : std::type_identity<typename Theirs<Result>::type(typename Theirs<Arguments>::type...)> {};

#define FST_TEXT(name) #name
#define FST_SYMBOL(name) std::string_view(FST_TEXT(name))

// A header renames a function by a macro when its arguments change.
#define FST_CHECK_FUNCTION(name, signature)                                         \
  [[maybe_unused]] constexpr Theirs<signature>::type* declared_##name = &hip##name; \
  static_assert(FST_SYMBOL(hip##name) == "hip" #name);
FST_HIP_FUNCTIONS(FST_CHECK_FUNCTION)

#define FST_CHECK_VALUE(name) static_assert(unsigned{name} == unsigned{hip##name})
FST_CHECK_VALUE(Success);
FST_CHECK_VALUE(ErrorNoDevice);
FST_CHECK_VALUE(ErrorNotReady);
FST_CHECK_VALUE(MemcpyHostToDevice);
FST_CHECK_VALUE(MemcpyDeviceToHost);
FST_CHECK_VALUE(EventDisableTiming);
FST_CHECK_VALUE(HostRegisterPortable);
FST_CHECK_VALUE(StreamNonBlocking);
static_assert(sizeof(Error_t) == sizeof(hipError_t) && sizeof(MemcpyKind) == sizeof(hipMemcpyKind));

#define FST_CHECK_FIELD(ours, theirs)                                                            \
  static_assert(offsetof(PointerAttribute_t, ours) == offsetof(hipPointerAttribute_t, theirs) && \
                sizeof(PointerAttribute_t::ours) == sizeof(hipPointerAttribute_t::theirs))
static_assert(sizeof(PointerAttribute_t) == sizeof(hipPointerAttribute_t));
FST_CHECK_FIELD(device, device);
FST_CHECK_FIELD(devicePointer, devicePointer);
FST_CHECK_FIELD(hostPointer, hostPointer);
FST_CHECK_FIELD(isManaged, isManaged);
FST_CHECK_FIELD(allocationFlags, allocationFlags);

template <class Properties>
constexpr bool fits(const Revision& revision) {
  return sizeof(Properties) <= sizeof(DeviceProp_t) && alignof(Properties) <= alignof(DeviceProp_t) &&
         offsetof(Properties, name) == 0 && std::is_same_v<decltype(Properties::name), char[256]> &&
         offsetof(Properties, totalGlobalMem) == revision.total_memory_offset &&
         std::is_same_v<decltype(Properties::totalGlobalMem), std::size_t> &&
         offsetof(Properties, gcnArchName) == revision.architecture_offset &&
         std::is_same_v<decltype(Properties::gcnArchName), char[256]>;
}

#if HIP_VERSION_MAJOR >= 6
constexpr Revision revision = since_6;
FST_CHECK_FIELD(type, type);
static_assert(fits<hipDeviceProp_tR0000>(before_6));  // AMD's own record of the last HIP 5
#else
constexpr Revision revision = before_6;
FST_CHECK_FIELD(type, memoryType);
#endif
static_assert(fits<hipDeviceProp_t>(revision));
static_assert(revision.memory_type_device == hipMemoryTypeDevice);
static_assert(FST_SYMBOL(hipGetDeviceProperties) == revision.properties_function);
static_assert(std::is_same_v<decltype(hipGetDeviceProperties), Theirs<PropertiesFunction>::type>);

}  // namespace
}  // namespace fst::gpu::hip
