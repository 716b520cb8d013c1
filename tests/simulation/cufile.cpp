// A stand-in for libcufile over the simulated GPUs. Like the real one, it logs into the working directory.
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "simulation/device_address.hpp"

namespace {

struct Status {
  int error;
  int driver_error;
};

struct Description {
  int type;
  alignas(8) int descriptor;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

Status cuFileDriverOpen() {
  const char* log = std::getenv("CUFILE_LOGFILE_PATH");
  std::ofstream(log != nullptr ? log : "cufile.log") << "started\n";
  return {};
}

Status cuFileDriverGetProperties(unsigned* properties) {
  std::memset(properties, 0, 56);
  properties[0] = std::getenv("FST_SIMULATED_NVIDIA_FS") != nullptr ? 2 : 0;  // the driver's major version
  return {};
}

Status cuFileHandleRegister(void** handle, const Description* description) {
  if (const char* error = std::getenv("FST_SIMULATED_CUFILE_ERROR"))
    return {static_cast<int>(std::strtol(error, nullptr, 10))};
  *handle = new int(description->descriptor);
  return {};
}

void cuFileHandleDeregister(void* handle) { delete static_cast<int*>(handle); }
Status cuFileBufRegister(const void*, std::size_t, int) { return {}; }
Status cuFileBufDeregister(const void*) { return {}; }

ssize_t cuFileRead(void* handle, void* buffer, std::size_t bytes, off_t offset, off_t buffer_offset) {
  const std::size_t rounded = (bytes + 4095) / 4096 * 4096;  // the descriptor may be a direct one
  void* bounce = std::aligned_alloc(4096, rounded);
  ssize_t got = pread(*static_cast<int*>(handle), bounce, rounded, offset);
  if (got > static_cast<ssize_t>(bytes)) got = static_cast<ssize_t>(bytes);
  if (got > 0) std::memcpy(static_cast<char*>(fst::test::memory_behind(buffer)) + buffer_offset, bounce, got);
  std::free(bounce);
  return got;
}
}
// NOLINTEND(readability-identifier-naming)
