// The config and tokenizer files that go with saved weights.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "fst/options.hpp"
#include "plan/layout.hpp"

namespace fst {

struct ModelFile {
  std::string name;
  std::string source;  ///< the path it was read from, if any
  std::string contents;

  /// Whether the file at `path` already has these contents.
  [[nodiscard]] bool is_at(const std::string& path) const;
};

/// The checkpoint's own, with config.json changed to describe what the layout converts. Fused tensors also
/// get an index that keeps vLLM from loading them.
std::vector<ModelFile> read_model_files(const Catalog& catalog, const Layout& layout, const Options& options);

}  // namespace fst
