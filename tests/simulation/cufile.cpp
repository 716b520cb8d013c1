// A stand-in for libcufile over the simulated GPUs. Like the real one, it logs into the working directory.
// Where the build has cufile.h, it takes its types from there, and so doesn't share a mistake of ours.
#include <fstream>

#include "simulation/gds_stand_in.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
#ifdef FST_HAS_VENDOR_HEADER
#include <cufile.h>
#else
#include "io/gds_abi.hpp"
using CUfileError_t = fst::gds::Status;
using CUfileDescr_t = fst::gds::FileDescription;
using CUfileDrvProps_t = fst::gds::Properties;
constexpr int CU_FILE_HANDLE_TYPE_OPAQUE_FD = 1;
constexpr int CU_FILE_ALLOW_COMPAT_MODE = 1;
#endif

using namespace fst::test;

extern "C" {

CUfileError_t cuFileDriverOpen() {
  const char* log = std::getenv("CUFILE_LOGFILE_PATH");
  std::ofstream(log != nullptr ? log : "cufile.log") << "started\n";
  return {};
}

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t* properties) {
  *properties = {};
  properties->nvfs.major_version = simulated_number("FST_SIMULATED_NVIDIA_FS") != 0 ? 2 : 0;
  properties->nvfs.dstatusflags = simulated_number("FST_SIMULATED_CUFILE_STORAGE");
  properties->fflags = simulated_number("FST_SIMULATED_CUFILE_FEATURES");
  if (simulated_number("FST_SIMULATED_CUFILE_MAY_FALL_BACK") != 0)
    properties->nvfs.dcontrolflags = 1U << CU_FILE_ALLOW_COMPAT_MODE;
  return {};
}

CUfileError_t cuFileHandleRegister(void** handle, CUfileDescr_t* description) {
  if (description->type != CU_FILE_HANDLE_TYPE_OPAQUE_FD || description->fs_ops != nullptr) std::abort();
  const long error = simulated_number("FST_SIMULATED_CUFILE_ERROR");
  if (error == 0) *handle = new int(description->handle.fd);
  return status_with<CUfileError_t>(error);
}

void cuFileHandleDeregister(void* handle) { delete static_cast<int*>(handle); }
CUfileError_t cuFileBufRegister(const void*, std::size_t, int) { return {}; }
CUfileError_t cuFileBufDeregister(const void*) { return {}; }

ssize_t cuFileRead(void* handle, void* buffer, std::size_t bytes, off_t offset, off_t buffer_offset) {
  return read_to_device(*static_cast<int*>(handle), buffer, bytes, offset, buffer_offset);
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
