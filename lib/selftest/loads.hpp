// The checks that load synthetic models through the public API. `devices` is a value of --device.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "bench/synthetic.hpp"
#include "selftest/runner.hpp"

namespace fst::selftest {

/// A synthetic checkpoint in a folder of its own, which goes when this does.
class ScratchModel {
 public:
  ScratchModel(const std::string& parent, bench::Family family, std::uint64_t bytes,
               const std::function<void()>& poll);

  [[nodiscard]] const std::string& path() const { return folder_.path(); }

 private:
  bench::ScratchFolder folder_;
};

struct LoadModels {
  ScratchModel bf16;
  ScratchModel fp8;
};

/// Loads that are compared with a second reading on the CPU. The list is the same for every device.
std::vector<Check> load_checks(const LoadModels& models, const std::string& device);

/// The same, with ranks on several GPUs.
std::vector<Check> spread_load_checks(const LoadModels& models, const std::string& devices, unsigned tp);

/// Verified loads that give their speed, and the bus's.
Check speed_check(const ScratchModel& model, const std::string& devices, unsigned tp, Io io);

}  // namespace fst::selftest
