// Making a checkpoint cold or warm, with no privileges and no effect on other files.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "bench/sweep.hpp"
#include "checkpoint/catalog.hpp"

namespace fst::bench {

/// So much of a checkpoint may be in the wrong state.
constexpr double stray_page_share = 0.01;

/// Evicts the files or reads them in, then looks at every page, and gives the state that they are really in.
Cache prepare_cache(std::span<const SourceFile> files, Cache wanted, const std::function<void()>& poll);

bool is_on_streaming_mount(std::span<const SourceFile> files);

/// Most FUSE mounts drop a file's cached pages whenever it is opened, so that no load can be warm.
bool drops_pages_on_opening(const SourceFile& file);

/// A sentence on why the state isn't what was asked for, and what to do about it.
std::string_view explain_cache(Cache state);

}  // namespace fst::bench
