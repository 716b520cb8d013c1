// NVIDIA's cuFile.
#include "io/cufile_settings.hpp"
#include "io/gds_vendor.hpp"
#include "sys/fail.hpp"

namespace fst {
namespace {

class Cufile final : public GdsVendor {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuFile"; }

  void require() const override { static_cast<void>(load()); }

  [[nodiscard]] SharedLibrary load() const override {
    std::string reason;
    for (const char* library : {"libcufile.so.0", "/usr/local/cuda/lib64/libcufile.so.0"}) {
      try {
        return SharedLibrary(library);
      } catch (const Error& error) {
        if (reason.empty()) reason = error.what();
      }
    }
    fail(Failure::unavailable, "{}. Install it, and put it on LD_LIBRARY_PATH", reason);
  }

  [[nodiscard]] GdsMode mode(const SharedLibrary& started) const override {
    if (cufile_is_forced_into_compatibility()) return {.native = false};
    gds::Properties properties{};
    if (find(started, gds::driver_get_properties)(&properties).err != 0) return {};
    // P2PDMA needs no nvidia-fs. Older versions show it among the kinds of storage, and newer ones as a
    // feature.
    const bool has_direct_path = properties.nvfs.major_version != 0 || properties.nvfs.dstatusflags != 0 ||
                                 (properties.fflags & gds::p2pdma_supported) != 0;
    if (!has_direct_path) return {.native = false};
    // Where compatibility mode is allowed, the library falls back file by file without a word.
    if ((properties.nvfs.dcontrolflags & gds::compatibility_allowed) != 0) return {};
    return {.native = true};
  }

  [[nodiscard]] gds::Status status_of_read(std::int64_t result) const override {
    return {static_cast<int>(-result), 0};
  }

  [[nodiscard]] std::string explain(gds::Status status) const override {
    switch (status.err) {
      case gds::driver_not_loaded:
        return "it has no direct path. Load the nvidia-fs driver, or set use_pci_p2pdma or allow_compat_mode "
               "in cufile.json";
      case gds::file_not_supported:
      case gds::invalid_file_type: return "this file system doesn't support GDS. Use ext4 or XFS on NVMe";
      case gds::invalid_open_flag:
      case gds::not_opened_direct:
        return "it needs the file opened with O_DIRECT. Drop --direct off, or move the file";
      case gds::handle_not_registered:
      case gds::internal_error:
        return "it can't identify the file's block device, as happens without udev data in containers and "
               "virtual machines. Mount /run/udev, or move the file to a local NVMe volume";
      default: return "set CUFILE_LOGFILE_PATH to a file to see its own account";
    }
  }
};

}  // namespace

const GdsVendor& cufile_vendor() {
  static const auto& vendor = *new Cufile;  // never destroyed, since a thread may still load at exit
  return vendor;
}

}  // namespace fst
