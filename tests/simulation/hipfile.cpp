// A stand-in for libhipfile over the simulated GPUs, which refuses what hipFile 0.2 refuses. Where the build
// has hipfile.h, it takes its types from there.
#include <strings.h>

#include <cerrno>
#include <map>
#include <mutex>

#include "simulation/gds_stand_in.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
#ifdef FST_HAS_VENDOR_HEADER
#include <hipfile.h>
#else
#include "io/gds_abi.hpp"
using hipFileError_t = fst::gds::Status;
using hipFileDescr_t = fst::gds::FileDescription;
constexpr int hipFileHandleTypeOpaqueFD = 1;
constexpr int hipFileInvalidValue = 5022;
constexpr int hipFileInternalError = 5030;
#endif

using namespace fst::test;

namespace {

std::mutex mutex;
std::map<const void*, std::size_t> registered_bytes;

bool variable_is(const char* variable, const char* word) {
  const char* value = std::getenv(variable);
  return value != nullptr && strcasecmp(value, word) == 0;
}

bool overruns(const void* buffer, std::size_t end) {
  const std::lock_guard lock(mutex);
  const auto found = registered_bytes.find(buffer);
  return found != registered_bytes.end() && end > found->second;
}

}  // namespace

extern "C" {

hipFileError_t hipFileDriverOpen() { return {}; }

hipFileError_t hipFileHandleRegister(void** handle, hipFileDescr_t* description) {
  if (description->type != hipFileHandleTypeOpaqueFD) std::abort();
  const long error = simulated_number("FST_SIMULATED_HIPFILE_ERROR");
  if (error == 0) *handle = new int(description->handle.fd);
  return status_with<hipFileError_t>(error);
}

void hipFileHandleDeregister(void* handle) { delete static_cast<int*>(handle); }

hipFileError_t hipFileBufRegister(const void* buffer, std::size_t bytes, int) {
  const std::lock_guard lock(mutex);
  registered_bytes[buffer] = bytes;
  return {};
}

hipFileError_t hipFileBufDeregister(const void* buffer) {
  const std::lock_guard lock(mutex);
  registered_bytes.erase(buffer);
  return {};
}

ssize_t hipFileRead(void* handle, void* buffer, std::size_t bytes, off_t offset, off_t buffer_offset) {
  if (const long error = simulated_number("FST_SIMULATED_HIPFILE_READ_ERROR")) {
    if (const long number = simulated_number("FST_SIMULATED_HIPFILE_ERRNO")) errno = static_cast<int>(number);
    return -error;
  }
  const bool is_direct = simulated_number("FST_SIMULATED_HIPFILE_DIRECT_PATH") != 0 &&
                         !variable_is("HIPFILE_FORCE_COMPAT_MODE", "true") &&
                         (bytes | offset | buffer_offset) % 4096 == 0;
  if (!is_direct && variable_is("HIPFILE_ALLOW_COMPAT_MODE", "false")) return -hipFileInternalError;
  if (overruns(buffer, buffer_offset + bytes)) return -hipFileInvalidValue;
  if (const std::size_t most = simulated_number("FST_SIMULATED_HIPFILE_LARGEST_READ"))
    bytes = std::min(bytes, most);
  return read_to_device(*static_cast<int*>(handle), buffer, bytes, offset, buffer_offset);
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
