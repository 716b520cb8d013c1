// Reads of local files straight into device memory.
#pragma once

#include <memory>

#include "io/open_file.hpp"
#include "io/source.hpp"

namespace fst {

/// Throws Error (unavailable) with the cause and the remedy.
std::unique_ptr<Fetcher> make_gds_fetcher(std::unique_ptr<FileTable> files, const FetchRequest& request);

/// Why GDS is not certain to bypass host memory for these files and devices; empty if it is.
std::string why_no_native_gds(FileTable& files, const FetchRequest& request);

}  // namespace fst
