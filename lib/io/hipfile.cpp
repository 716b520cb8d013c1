// AMD's hipFile.
#include <fmt/format.h>

#include "io/gds_vendor.hpp"
#include "io/hipfile_search.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// hipFile implements no call that tells its mode. It takes these two words in any case, and ignores others.
std::optional<bool> hipfile_is_native() {
  if (lower(environment("HIPFILE_FORCE_COMPAT_MODE").value_or("")) == "true") return false;
  if (lower(environment("HIPFILE_ALLOW_COMPAT_MODE").value_or("")) == "false") return true;
  return std::nullopt;
}

class Hipfile final : public GdsVendor {
 public:
  [[nodiscard]] std::string_view name() const override { return "hipFile"; }

  void require() const override { require_hipfile(); }
  [[nodiscard]] SharedLibrary load() const override { return SharedLibrary(find_fitting_hipfile()); }

  [[nodiscard]] GdsMode mode(const SharedLibrary& /*started*/) const override {
    const std::optional<bool> native = hipfile_is_native();
    return {.native = native, .reopens_files = true, .needs_whole_blocks = native == true};
  }

  /// Before 0.7, a failure of the runtime comes back as minus its hipError_t.
  [[nodiscard]] gds::Status status_of_read(std::int64_t result) const override {
    const auto code = static_cast<int>(-result);
    return code > gds::base ? gds::Status{code, 0} : gds::Status{gds::runtime_failed, code};
  }

  [[nodiscard]] std::string explain(gds::Status status) const override {
    if (status.err == gds::runtime_failed) {
      return fmt::format("the HIP runtime failed{}. Set AMD_LOG_LEVEL=1 to see its own account",
                         status.cu_err != 0 ? fmt::format(" with hipError_t {}", status.cu_err) : "");
    }
    if (status.err == gds::no_descriptor) return "it has run out of file descriptors. Raise ulimit -n";
    if (status.err == gds::internal_error && hipfile_is_native() == true) {
      return "its direct path needs ext4 or XFS on a local NVMe drive, and P2PDMA in the kernel. Run ROCm's "
             "ais-check, or unset HIPFILE_ALLOW_COMPAT_MODE";
    }
    return "run ROCm's ais-check to see what this machine lacks";
  }
};

}  // namespace

const GdsVendor& hipfile_vendor() {
  static const auto& vendor = *new Hipfile;  // never destroyed, since a thread may still load at exit
  return vendor;
}

}  // namespace fst
