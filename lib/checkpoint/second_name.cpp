#include "checkpoint/second_name.hpp"

#include "checkpoint/paths.hpp"
#include "checkpoint/save_metadata.hpp"

namespace fst {

bool is_second_name(const std::string& folder, std::string_view name, const FileTree& tree) {
  if (name != adapter_file && name != mistral_file && name != model_file) return false;
  const auto second = peek_save_metadata(path_in(folder, name), tree.source()).value_or(std::nullopt);
  if (!second || !second->is_unsplit() || second->parts != 1) return false;
  const std::string plain = path_in(folder, file_name_of(RankPart{}));
  const auto first =
      peek_save_metadata(tree.is_present(plain) ? plain : path_in(folder, file_name_of(RankPart{}, true)),
                         tree.source())
          .value_or(std::nullopt);
  return !first || (first->set == second->set && first->rank_digest == second->rank_digest);
}

bool has_saved_adapter(const std::string& folder, const FileTree& tree) {
  return tree.is_present(path_in(folder, "adapter_config.json")) &&
         (!tree.is_present(path_in(folder, "config.json")) ||
          tree.is_present(path_in(folder, index_in_place_of(adapter_file))));
}

}  // namespace fst
