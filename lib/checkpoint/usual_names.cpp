#include "checkpoint/usual_names.hpp"

#include <fmt/format.h>

#include <set>

#include "checkpoint/file_name.hpp"
#include "checkpoint/paths.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::string_view usual_stems = "model diffusion_pytorch_model consolidated adapter_model";
constexpr std::string_view usual_other_files =
    "config.json params.json adapter_config.json model_index.json modules.json generation_config.json "
    "preprocessor_config.json processor_config.json scheduler_config.json hf_quant_config.json "
    "tokenizer.json tokenizer_config.json tokenizer.model special_tokens_map.json added_tokens.json "
    "vocab.json "
    "vocab.txt merges.txt spiece.model tekken.json chat_template.jinja chat_template.json";

/// Beyond what --save and vLLM write. It also ends the search on a server that has a file for any name.
constexpr unsigned most_ranks_tried = 1024;
constexpr std::size_t most_names_found = 4096;

class NameSearch {
 public:
  NameSearch(const FileTree& tree, const std::string& folder) : tree_(tree), folder_(folder) {}

  std::vector<std::string> run(std::string_view variant) {
    std::vector<std::string> names{file_name_of(RankPart{}, false), file_name_of(RankPart{}, true),
                                   file_name_of(StagePart{}, false)};
    for (const std::string_view name : split(usual_other_files, ' ')) names.emplace_back(name);
    for (const std::string_view stem : split(usual_stems, ' ')) {
      names.push_back(fmt::format("{}.safetensors", stem));
      names.push_back(fmt::format("{}.safetensors.index.json", stem));
      if (variant.empty()) continue;
      names.push_back(fmt::format("{}.{}.safetensors", stem, variant));
      names.push_back(fmt::format("{}.safetensors.index.{}.json", stem, variant));
    }
    while (!names.empty() && found_.size() < most_names_found) {
      std::vector<std::string> next;
      for (const std::string& name : keep_present(names)) add_successors(name, next);
      names = std::move(next);
    }
    if (found_.contains("model_index.json")) add_components();
    return {found_.begin(), found_.end()};
  }

 private:
  std::vector<std::string> keep_present(const std::vector<std::string>& names) {
    std::vector<std::string> paths;
    paths.reserve(names.size());
    for (const std::string& name : names) paths.push_back(path_in(folder_, name));
    tree_.anticipate(paths);
    std::vector<std::string> present;
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (tree_.is_present(paths[i]) && found_.insert(names[i]).second) present.push_back(names[i]);
    }
    return present;
  }

  /// Saved ranks are numbered without gaps.
  static void add_successors(const std::string& name, std::vector<std::string>& next) {
    const bool packed = is_packed_name(name);
    const std::optional<StagePart> staged = stage_part_in(name);
    const std::optional<RankPart> place = staged ? staged->place : rank_part_in(name);
    if (!place) return;
    const auto add = [&](RankPart other) {
      next.push_back(staged ? file_name_of(StagePart{staged->stage, other}, packed)
                            : file_name_of(other, packed));
    };
    add({place->rank, place->part + 1});
    if (place->part == 0 && place->rank + 1 < most_ranks_tried) add({place->rank + 1, 0});
    if (staged && *place == RankPart{})
      next.push_back(file_name_of(StagePart{staged->stage + 1, {}}, packed));
  }

  void add_components() {
    const Json index = tree_.read_json(path_in(folder_, "model_index.json"), MiB);
    for (const Json& entry : index.items) {
      const bool is_plain = !entry.key.empty() && entry.key.find_first_of("./") == std::string::npos;
      if (is_plain && entry.items.size() == 2 && entry.items[1].is(Json::Type::string))
        found_.insert(entry.key);
    }
  }

  const FileTree& tree_;
  const std::string& folder_;
  std::set<std::string> found_;
};

}  // namespace

std::vector<std::string> names_in_folder(const FileTree& tree, const std::string& folder,
                                         std::string_view variant) {
  std::optional<std::vector<std::string>> names = tree.list(folder);
  return names ? std::move(*names) : NameSearch(tree, folder).run(variant);
}

}  // namespace fst
