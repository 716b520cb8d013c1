// Some programs look for one file by name and read no index. For them, a save's only file has a second name.
#pragma once

#include <string>
#include <string_view>

#include "checkpoint/paths.hpp"

namespace fst {

constexpr std::string_view adapter_file = "adapter_model.safetensors";
constexpr std::string_view mistral_file = "consolidated.safetensors";
constexpr std::string_view model_file = "model.safetensors";

/// Whether the folder's file `name` is the second name of what --save wrote there, or a copy of that, as it
/// becomes when the folder is copied. It still is if the first name has been removed.
bool is_second_name(const std::string& folder, std::string_view name, const FileTree& tree = *local_tree());

/// A packed save has no second name. An index of this name, which leads nowhere, records what that would be.
inline std::string index_in_place_of(std::string_view second_name) {
  return std::string(second_name) + ".index.json";
}

/// Whether the folder's configs say that the ranks saved in it are an adapter's.
bool has_saved_adapter(const std::string& folder, const FileTree& tree);

}  // namespace fst
