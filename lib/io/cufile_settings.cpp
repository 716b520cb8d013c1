#include "io/cufile_settings.hpp"

#include <unistd.h>

#include <optional>

#include "sys/file.hpp"
#include "sys/json.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// The file's "properties", which variables override.
class CufileSettings {
 public:
  CufileSettings() {
    const std::string path = environment("CUFILE_ENV_PATH_JSON").value_or("/etc/cufile.json");
    if (access(path.c_str(), R_OK) != 0) return;
    try {
      document_ = parse_json_with_comments(read_text_file(path, MiB, Failure::unavailable), path,
                                           Failure::unavailable);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): cuFile complains of it, if it is ever started
    }
  }

  [[nodiscard]] std::optional<bool> flag(const char* variable, const char* property) const {
    const std::string given = lower(environment(variable).value_or(""));
    if (given == "true" || given == "1") return true;
    if (given == "false" || given == "0") return false;
    const Json* properties = document_.find("properties");
    const Json* value = properties == nullptr ? nullptr : properties->find(property);
    return value == nullptr ? std::nullopt : value->as_bool();
  }

  [[nodiscard]] bool forces_compatibility() const {
    return flag("CUFILE_FORCE_COMPAT_MODE", "force_compat_mode") == true;
  }

 private:
  Json document_;
};

}  // namespace

bool cufile_is_forced_into_compatibility() { return CufileSettings().forces_compatibility(); }

std::string why_cufile_is_not_worth_starting() {
  const CufileSettings settings;
  if (access("/proc/driver/nvidia-fs", F_OK) != 0 &&
      settings.flag("CUFILE_USE_PCIP2PDMA", "use_pci_p2pdma") != true)
    return "the nvidia-fs driver isn't loaded, and use_pci_p2pdma isn't on in cufile.json";
  if (settings.forces_compatibility()) return "cuFile's compatibility mode is forced";
  if (settings.flag("CUFILE_ALLOW_COMPAT_MODE", "allow_compat_mode") == true)
    return "allow_compat_mode is on in cufile.json";
  return {};
}

}  // namespace fst
