#include "save/embedding_modules.hpp"

#include <filesystem>

#include "checkpoint/paths.hpp"
#include "sys/fail.hpp"
#include "sys/json.hpp"
#include "sys/numbers.hpp"

namespace fst {
namespace {

Json read_module_list(const FileTree& tree, const std::string& path) {
  try {
    // The file is an array, and parse_json takes only objects.
    const std::string text = tree.read_text(path, MiB);
    return parse_json(fmt::format(R"({{"modules": {}}})", text), path, Failure::checkpoint).items.at(0);
  } catch (const Error& error) {
    if (error.failure() != Failure::checkpoint) throw;
    return {};
  }
}

}  // namespace

EmbeddingModules read_embedding_modules(const FileTree& tree, const std::string& folder) {
  EmbeddingModules modules;
  const Json list = read_module_list(tree, path_in(folder, "modules.json"));
  for (const Json& module : list.items) {
    const Json* path = module.find("path");
    const Json* type = module.find("type");
    if (path == nullptr || type == nullptr) continue;
    const std::filesystem::path place = std::filesystem::path(path->text).lexically_normal();
    if (place.empty() || place == ".") {
      // A model's own module may read the weights in any way, but most wrap transformers.
      modules.root_needs_model_file =
          type->text.starts_with("sentence_transformers.") && type->text.ends_with("Embedding");
    } else if (place.is_relative() && !place.string().starts_with('.')) {
      modules.folders.insert(*place.begin());
    }
  }
  return modules;
}

}  // namespace fst
