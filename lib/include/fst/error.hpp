#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace fst {

/// Why something failed. The values are the commands' exit codes.
enum class Failure : std::uint8_t {
  system = 1,       ///< a read, write, allocation or device call failed
  usage = 2,        ///< wrong options, or an impossible plan
  checkpoint = 3,   ///< the checkpoint is missing or invalid
  integrity = 4,    ///< a checksum or value check failed
  unavailable = 5,  ///< the device or I/O engine asked for isn't available
  too_slow = 6,     ///< slower than the speed gate
};

/// The exception that fst throws. Its message is safe to print on a terminal.
class Error : public std::runtime_error {
 public:
  Error(Failure failure, const std::string& message) : std::runtime_error(message), failure_(failure) {}

  [[nodiscard]] Failure failure() const noexcept { return failure_; }
  [[nodiscard]] int exit_code() const noexcept { return static_cast<int>(failure_); }

 private:
  Failure failure_;
};

}  // namespace fst
