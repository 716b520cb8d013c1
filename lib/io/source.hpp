#pragma once

#include <cstdint>
#include <string>

#include "sys/file.hpp"

namespace fst {

struct SourceFile {
  std::string path;  ///< as found, with links unresolved
  FileIdentity identity;
  std::uint64_t data_offset = 0;
};

}  // namespace fst
