// What we use of the interface that cuFile and hipFile share, at their soname 0, so that building needs
// neither's header. Members have cufile.h's names. tests/simulation/check_*.cpp compare all of it with the
// vendors' headers.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstddef>
#include <string_view>

namespace fst::gds {

enum Code : int {  // NOLINT(performance-enum-size)
  /// The library's own codes are above this, and a GPU runtime's below it.
  base = 5000,
  driver_not_loaded = 5001,
  file_not_supported = 5008,
  runtime_failed = 5011,
  invalid_file_type = 5018,
  invalid_open_flag = 5019,
  not_opened_direct = 5020,
  handle_not_registered = 5027,
  internal_error = 5030,
  no_descriptor = 5031,
};

struct Status {
  int err;
  int cu_err;  ///< the GPU runtime's own error, with runtime_failed
};

constexpr int linux_descriptor = 1;

struct FileDescription {
  int type;
  union {
    int fd;
    void* other;
  } handle;
  const void* fs_ops;
};

/// Only cuFile fills this in.
struct Properties {
  struct {
    unsigned major_version, minor_version;  ///< of nvidia-fs
    std::size_t poll_thresh_size, max_direct_io_size;
    unsigned dstatusflags;  ///< the kinds of storage that have a direct path
    unsigned dcontrolflags;
  } nvfs;
  unsigned fflags;
  std::array<unsigned, 63> rest;  ///< with room for what later versions add
};

constexpr unsigned compatibility_allowed = 1U << 1;  ///< in dcontrolflags
constexpr unsigned p2pdma_supported = 1U << 4;       ///< in fflags

/// A function's type, and its name after the vendor's prefix.
template <class Function>
struct Symbol {
  using Pointer = Function*;
  std::string_view name;
};

constexpr Symbol<Status()> driver_open{"DriverOpen"};
constexpr Symbol<Status(Properties*)> driver_get_properties{"DriverGetProperties"};
constexpr Symbol<Status(void**, FileDescription*)> handle_register{"HandleRegister"};
constexpr Symbol<void(void*)> handle_deregister{"HandleDeregister"};
constexpr Symbol<Status(const void*, std::size_t, int)> buffer_register{"BufRegister"};
constexpr Symbol<Status(const void*)> buffer_deregister{"BufDeregister"};
constexpr Symbol<ssize_t(void*, void*, std::size_t, off_t, off_t)> read{"Read"};

}  // namespace fst::gds
