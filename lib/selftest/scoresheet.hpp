// The self-test's report, and the count of what held.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "selftest/pasteable.hpp"
#include "selftest/runner.hpp"

namespace fst::selftest {

struct DeviceOutcome {
  std::string device;  ///< empty where the check's name or its heading says so
  Outcome outcome;
};

class Scoresheet {
 public:
  explicit Scoresheet(std::function<void(std::string_view)> print) : print_(std::move(print)) {}

  /// Everything is printed through this, so that no line is too long or names anyone.
  void write(std::string_view lead, std::string_view text) const;
  void heading(std::string_view text) const;
  void row(std::string_view label, std::string_view text) const;

  /// One row for a check on all devices, and below it what each has to say.
  void record(const Check& check, const std::vector<DeviceOutcome>& outcomes);

  [[nodiscard]] unsigned failed() const { return failed_; }
  [[nodiscard]] std::string totals() const;

 private:
  std::function<void(std::string_view)> print_;
  Identity identity_ = find_identity();
  unsigned held_ = 0;
  unsigned failed_ = 0;
  unsigned skipped_ = 0;
  unsigned not_run_ = 0;
};

}  // namespace fst::selftest
