#include "io/gds_library.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <mutex>

#include "sys/fail.hpp"
#include "sys/shared_library.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

// The few declarations that are needed, so that building takes no cuFile headers. They are those of the
// library's soname 0.
struct GdsStatus {
  int error;
  int driver_error;
};

struct GdsFileDescription {
  int type = 1;  // a Linux descriptor
  union {
    int descriptor;
    void* other;
  };
  const void* operations = nullptr;
};

struct GdsProperties {
  unsigned driver_major, driver_minor;
  std::size_t poll_threshold, largest_read;
  unsigned supported_storage, control_flags;
  std::array<unsigned, 64> rest;
};

/// What differs between vendors' libraries. AMD's hipFile, which mirrors cuFile, would be a second row.
struct GdsNames {
  DeviceKind kind;
  const char* prefix;
  std::array<const char*, 2> libraries;
  const char* log_variable;
  const char* force_compatibility_variable;
};

constexpr std::array gds_vendors = {GdsNames{DeviceKind::cuda,
                                             "cuFile",
                                             {"libcufile.so.0", "/usr/local/cuda/lib64/libcufile.so.0"},
                                             "CUFILE_LOGFILE_PATH",
                                             "CUFILE_FORCE_COMPAT_MODE"}};

std::string_view explain_gds_error(int error) {
  switch (error) {
    case 5001: return "the nvidia-fs driver isn't loaded. Load it, or set allow_compat_mode in cufile.json";
    case 5008:
    case 5018: return "this file system doesn't support GDS. Use ext4 or XFS on NVMe";
    case 5019:
    case 5020: return "it needs the file opened with O_DIRECT. Drop --direct off, or move the file";
    case 5027:
    case 5030:
      return "it can't identify the file's block device, as happens without udev data in containers and "
             "virtual machines. Mount /run/udev, or move the file to a local NVMe volume";
    default: return "set CUFILE_LOGFILE_PATH to a file to see its own account";
  }
}

SharedLibrary load_gds_library(const GdsNames& names) {
  setenv(names.log_variable, "/dev/null", 0);  // or it leaves a log in the working directory
  std::string reason;
  for (const char* library : names.libraries) {
    try {
      return SharedLibrary(library);
    } catch (const Error& error) {
      if (reason.empty()) reason = error.what();
    }
  }
  fail(Failure::unavailable,
       "{} is not available: {}. Install it, put it on LD_LIBRARY_PATH, or use --io auto.", names.prefix,
       reason);
}

class LoadedGds final : public GdsLibrary {
 public:
  explicit LoadedGds(const GdsNames& names) : names_(names), library_(load_gds_library(names)) {
    check(function<GdsStatus()>("DriverOpen")(), "cannot start");
    GdsProperties properties{};
    const bool told = function<GdsStatus(GdsProperties*)>("DriverGetProperties")(&properties).error == 0;
    constexpr unsigned compatibility_allowed = 1U << 1;
    const bool forced = lower(environment(names.force_compatibility_variable).value_or("")) == "true";
    // Where compatibility mode is allowed, the library falls back file by file without a word.
    if (forced || (told && properties.driver_major == 0 && properties.supported_storage == 0)) {
      native_ = false;
    } else if (told && (properties.control_flags & compatibility_allowed) == 0) {
      native_ = true;
    }
  }

  [[nodiscard]] std::optional<bool> is_native() const override { return native_; }

  std::shared_ptr<void> register_buffer(std::span<std::byte> buffer) override {
    // If this fails, reads still work, through the library's own buffers.
    if (register_buffer_(buffer.data(), buffer.size(), 0).error != 0) return nullptr;
    return {static_cast<void*>(buffer.data()), deregister_buffer_};
  }

  std::shared_ptr<void> register_file(const std::shared_ptr<OpenFile>& file, int descriptor) override {
    // A descriptor may be registered only once, so its users are counted.
    const std::lock_guard lock(mutex_);
    Registration& registration = files_[descriptor];
    if (registration.users == 0) {
      GdsFileDescription description{.descriptor = descriptor};
      check(register_file_(&registration.handle, &description),
            "cannot register " + printable(file->file().path()));
    }
    ++registration.users;
    return {registration.handle, [this, file, &registration](void* handle) {
              const std::lock_guard inner_lock(mutex_);
              if (--registration.users == 0) deregister_file_(handle);
            }};
  }

  std::int64_t read(void* handle, Range range, std::byte* buffer, std::uint64_t buffer_offset) override {
    const ssize_t got = read_(handle, buffer, range.size(), static_cast<off_t>(range.begin),
                              static_cast<off_t>(buffer_offset));
    if (got < -1) check({static_cast<int>(-got), 0}, "cannot read", Failure::system);
    return got == -1 ? -(errno != 0 ? errno : EIO) : got;
  }

 private:
  struct Registration {
    void* handle = nullptr;
    unsigned users = 0;
  };

  template <class Function>
  Function* function(const char* name) const {
    return library_.function<Function>((std::string(names_.prefix) + name).c_str());
  }

  void check(GdsStatus status, const std::string& what, Failure failure = Failure::unavailable) const {
    if (status.error == 0) return;
    fail(failure, "{} {} (error {}): {}. --io auto loads without it.", names_.prefix, what, status.error,
         explain_gds_error(status.error));
  }

  const GdsNames& names_;
  SharedLibrary library_;
  GdsStatus (*register_file_)(void**, GdsFileDescription*) =
      function<GdsStatus(void**, GdsFileDescription*)>("HandleRegister");
  void (*deregister_file_)(void*) = function<void(void*)>("HandleDeregister");
  GdsStatus (*register_buffer_)(const void*, std::size_t,
                                int) = function<GdsStatus(const void*, std::size_t, int)>("BufRegister");
  GdsStatus (*deregister_buffer_)(const void*) = function<GdsStatus(const void*)>("BufDeregister");
  ssize_t (*read_)(void*, void*, std::size_t, off_t,
                   off_t) = function<ssize_t(void*, void*, std::size_t, off_t, off_t)>("Read");
  std::optional<bool> native_;
  std::mutex mutex_;
  std::map<int, Registration> files_;
};

std::size_t gds_vendor_of(DeviceKind kind) {
  const auto* names = std::ranges::find(gds_vendors, kind, &GdsNames::kind);
  if (names != gds_vendors.end()) return names - gds_vendors.begin();
  fail(Failure::unavailable,
       "GPUDirect Storage reads into NVIDIA GPUs, and the device is {}. Use --device cuda, or --io auto.",
       name_of(kind));
}

}  // namespace

void require_gds(DeviceKind kind) { load_gds_library(gds_vendors[gds_vendor_of(kind)]); }

GdsLibrary& open_gds(DeviceKind kind) {
  static std::mutex mutex;
  static std::array<LoadedGds*, gds_vendors.size()> opened{};  // never closed, like the libraries
  const std::size_t vendor = gds_vendor_of(kind);
  const std::lock_guard lock(mutex);
  if (opened[vendor] == nullptr) opened[vendor] = new LoadedGds(gds_vendors[vendor]);
  return *opened[vendor];
}

bool gds_driver_is_loaded() { return access("/proc/driver/nvidia-fs", F_OK) == 0; }

}  // namespace fst
