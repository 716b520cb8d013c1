// All that differs between cuFile and hipFile.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "io/gds_abi.hpp"
#include "sys/shared_library.hpp"

namespace fst {

/// How a started library reads.
struct GdsMode {
  /// True or false where it is known whether reads really bypass host memory.
  std::optional<bool> native;
  /// It ignores how a file was opened: its direct path bypasses the page cache, and its other path doesn't.
  bool reopens_files = false;
  /// It refuses part of a block, even at the end of a file.
  bool needs_whole_blocks = false;
};

class GdsVendor {
 public:
  virtual ~GdsVendor() = default;

  /// The library's name, with which those of its functions start.
  [[nodiscard]] virtual std::string_view name() const = 0;

  /// These two throw Error with the reason and the remedy. Only the second needs an open device.
  virtual void require() const = 0;
  [[nodiscard]] virtual SharedLibrary load() const = 0;

  [[nodiscard]] virtual GdsMode mode(const SharedLibrary& started) const = 0;

  /// What a read that gave this negative result meant, unless it gave -1 and set errno.
  [[nodiscard]] virtual gds::Status status_of_read(std::int64_t result) const = 0;

  /// The cause and the remedy.
  [[nodiscard]] virtual std::string explain(gds::Status status) const = 0;

  template <class Function>
  Function* find(const SharedLibrary& library, gds::Symbol<Function> symbol) const {
    return library.function<Function>(std::string(name()).append(symbol.name).c_str());
  }
};

const GdsVendor& cufile_vendor();
const GdsVendor& hipfile_vendor();

}  // namespace fst
