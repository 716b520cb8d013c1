// What the kernel shows of the machine's GPUs, which needs no plug-in, runtime or driver.
#pragma once

#include <string>

#include "fst/tensor.hpp"

namespace fst {

/// Whether the machine has a GPU of this vendor's, even one that this process can't use.
bool machine_has_gpu(DeviceKind kind);

/// For a runtime that finds no GPU where the machine has one: the likeliest cause, and its remedy.
std::string how_to_reach_gpu(DeviceKind kind);

}  // namespace fst
