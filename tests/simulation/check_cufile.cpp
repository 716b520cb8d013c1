// Compiles only if our declarations agree with cufile.h.
#include <cufile.h>

#include "simulation/check_gds.hpp"

namespace fst::test {

template <>
struct Ours<CUfileError_t> {
  using Type = gds::Status;
};

template <>
struct Ours<CUfileDescr_t> {
  using Type = gds::FileDescription;
};

template <>
struct Ours<CUfileDrvProps_t> {
  using Type = gds::Properties;
};

static_assert(has_our_size<CUfileError_t>);
FST_SAME_MEMBER(CUfileError_t, err, err);
FST_SAME_MEMBER(CUfileError_t, cu_err, cu_err);

static_assert(has_our_size<CUfileDescr_t>);
FST_SAME_MEMBER(CUfileDescr_t, type, type);
FST_SAME_MEMBER(CUfileDescr_t, handle.fd, handle.fd);
FST_SAME_MEMBER(CUfileDescr_t, fs_ops, fs_ops);  // NOLINT(bugprone-sizeof-expression)

static_assert(sizeof(CUfileDrvProps_t) <= sizeof(gds::Properties));
FST_SAME_MEMBER(CUfileDrvProps_t, nvfs.major_version, nvfs.major_version);
FST_SAME_MEMBER(CUfileDrvProps_t, nvfs.dstatusflags, nvfs.dstatusflags);
FST_SAME_MEMBER(CUfileDrvProps_t, nvfs.dcontrolflags, nvfs.dcontrolflags);
FST_SAME_MEMBER(CUfileDrvProps_t, fflags, fflags);
static_assert(gds::compatibility_allowed == 1U << CU_FILE_ALLOW_COMPAT_MODE);
#ifdef CU_FILE_P2P_FLAG_PCI_P2PDMA  // older headers have neither name
static_assert(gds::p2pdma_supported == 1U << CU_FILE_P2P_SUPPORTED);
#endif

static_assert(same_value(gds::base, CUFILEOP_BASE_ERR));
static_assert(same_value(gds::driver_not_loaded, CU_FILE_DRIVER_NOT_INITIALIZED));
static_assert(same_value(gds::file_not_supported, CU_FILE_IO_NOT_SUPPORTED));
static_assert(same_value(gds::runtime_failed, CU_FILE_CUDA_DRIVER_ERROR));
static_assert(same_value(gds::invalid_file_type, CU_FILE_INVALID_FILE_TYPE));
static_assert(same_value(gds::invalid_open_flag, CU_FILE_INVALID_FILE_OPEN_FLAG));
static_assert(same_value(gds::not_opened_direct, CU_FILE_DIO_NOT_SET));
static_assert(same_value(gds::handle_not_registered, CU_FILE_HANDLE_NOT_REGISTERED));
static_assert(same_value(gds::internal_error, CU_FILE_INTERNAL_ERROR));
static_assert(same_value(gds::no_descriptor, CU_FILE_GETNEWFD_FAILED));
static_assert(same_value(gds::linux_descriptor, CU_FILE_HANDLE_TYPE_OPAQUE_FD));

FST_SAME_FUNCTION("cuFile", cuFileDriverOpen, gds::driver_open);
FST_SAME_FUNCTION("cuFile", cuFileHandleRegister, gds::handle_register);
FST_SAME_FUNCTION("cuFile", cuFileHandleDeregister, gds::handle_deregister);
FST_SAME_FUNCTION("cuFile", cuFileBufRegister, gds::buffer_register);
FST_SAME_FUNCTION("cuFile", cuFileBufDeregister, gds::buffer_deregister);
FST_SAME_FUNCTION("cuFile", cuFileRead, gds::read);
FST_SAME_FUNCTION("cuFile", cuFileDriverGetProperties, gds::driver_get_properties);

}  // namespace fst::test
