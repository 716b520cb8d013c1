// Makes a saved model's config describe the tensors as they were converted.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "fst/options.hpp"
#include "plan/layout.hpp"

namespace fst {

/// Whether a file of this name, or a key of a header's metadata, tells how the weights are quantised.
bool describes_quantization(std::string_view name);

/// Whether such a file or key of the source describes a quantisation that the layout replaces or undoes.
bool is_outdated_by_conversion(std::string_view name, const Layout& layout);

/// The new text of the config.json at `path`, or nothing if the layout changes nothing that it tells of.
std::optional<std::string> converted_config(const FileTree& tree, const std::string& path,
                                            const Layout& layout, const Options& options);

}  // namespace fst
