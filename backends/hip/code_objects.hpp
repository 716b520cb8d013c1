#pragma once

#include <span>
#include <string_view>

namespace fst::gpu {

/// The kernels for one kind of GPU, as an ELF file within the plug-in.
struct CodeObject {
  std::string_view target;  ///< "gfx942", or with features, "gfx942:xnack-"
  const char* begin;
  const char* end;
};

/// The build writes its definition, from code_objects.cpp.in.
std::span<const CodeObject> code_objects();

}  // namespace fst::gpu
