// fst-bench --self-test: checks a machine's GPUs, and writes a report to paste into a bug.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace fst::selftest {

struct Settings {
  std::string device = "auto";  ///< which here means every GPU of both vendors
  std::string folder;           ///< for the synthetic models; empty for the benchmark's default
  std::uint64_t model_bytes = 1'000'000'000;
  bool conformance = true;
  bool unpacking = true;  ///< those of the conformance checks that unpack frames
  bool loads = true;
  bool speed = true;
  double timeout_seconds = 60;
  bool in_process = false;

  /// These throw Error (usage).
  void set_parts(std::string_view list);
  void set_timeout(std::string_view seconds);
};

/// Gives the report to `print` as it grows, and throws Error afterwards unless the test passed. `poll` is
/// called often, and may throw. It forks, so the process must have one thread and must not have touched a
/// GPU.
void run_self_test(const Settings& settings, const std::function<void(std::string_view)>& print,
                   const std::function<void()>& poll);

}  // namespace fst::selftest
