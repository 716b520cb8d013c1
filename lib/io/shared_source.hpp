// The ranks of a job each want a little of every block. Through this source they read each block once between
// them, and divide the CPUs.
//
// The page cache does the sharing, so every process gets its bytes from the files that it opened itself, and
// none ever waits for another. All that they learn of one another is how many they are.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "io/source.hpp"

namespace fst {

/// Whether other processes will read the same files. Once one is seen, reads are shared in any case.
enum class Company : std::uint8_t {
  impossible,  ///< the options rule out a cache, so only the CPUs are divided
  unlikely,    ///< as where each rank has files of its own
  likely,      ///< reads are shared for a moment, in which the others can turn up
  certain,
};

/// This process counts as present for as long as the result lives, which must be longer than its fetchers do.
std::unique_ptr<Source> make_shared_source(const Source& source, std::span<const SourceFile> files,
                                           Company company);

}  // namespace fst
