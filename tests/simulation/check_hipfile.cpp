// Compiles only if our declarations agree with hipfile.h.
#include <hipfile.h>

#include "simulation/check_gds.hpp"

namespace fst::test {

template <>
struct Ours<hipFileError_t> {
  using Type = gds::Status;
};

template <>
struct Ours<hipFileDescr_t> {
  using Type = gds::FileDescription;
};

static_assert(has_our_size<hipFileError_t>);
FST_SAME_MEMBER(hipFileError_t, err, err);
FST_SAME_MEMBER(hipFileError_t, hip_drv_err, cu_err);

static_assert(has_our_size<hipFileDescr_t>);
FST_SAME_MEMBER(hipFileDescr_t, type, type);
FST_SAME_MEMBER(hipFileDescr_t, handle.fd, handle.fd);
FST_SAME_MEMBER(hipFileDescr_t, fs_ops, fs_ops);  // NOLINT(bugprone-sizeof-expression)

static_assert(static_cast<int>(hipErrorTbd) < gds::base);  // the last of the runtime's codes
static_assert(same_value(gds::base, HIPFILE_BASE_ERR));
static_assert(same_value(gds::driver_not_loaded, hipFileDriverNotInitialized));
static_assert(same_value(gds::file_not_supported, hipFileIONotSupported));
static_assert(same_value(gds::runtime_failed, hipFileHipDriverError));
static_assert(same_value(gds::invalid_file_type, hipFileInvalidFileType));
static_assert(same_value(gds::invalid_open_flag, hipFileInvalidFileOpenFlag));
static_assert(same_value(gds::not_opened_direct, hipFileDIONotSet));
static_assert(same_value(gds::handle_not_registered, hipFileHandleNotRegistered));
static_assert(same_value(gds::internal_error, hipFileInternalError));
static_assert(same_value(gds::no_descriptor, hipFileGetNewFDFailed));
static_assert(same_value(gds::linux_descriptor, hipFileHandleTypeOpaqueFD));

FST_SAME_FUNCTION("hipFile", hipFileDriverOpen, gds::driver_open);
FST_SAME_FUNCTION("hipFile", hipFileHandleRegister, gds::handle_register);
FST_SAME_FUNCTION("hipFile", hipFileHandleDeregister, gds::handle_deregister);
FST_SAME_FUNCTION("hipFile", hipFileBufRegister, gds::buffer_register);
FST_SAME_FUNCTION("hipFile", hipFileBufDeregister, gds::buffer_deregister);
FST_SAME_FUNCTION("hipFile", hipFileRead, gds::read);

}  // namespace fst::test
