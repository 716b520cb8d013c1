#include "checkpoint/second_name.hpp"

#include "checkpoint/paths.hpp"
#include "checkpoint/save_metadata.hpp"

namespace fst {

bool is_second_name(const std::string& folder, std::string_view name) {
  if (name != adapter_file && name != mistral_file && name != model_file) return false;
  const auto second = peek_save_metadata(path_in(folder, name)).value_or(std::nullopt);
  if (!second || !second->is_unsplit() || second->parts != 1) return false;
  const std::string plain = path_in(folder, file_name_of(RankPart{}));
  const auto first =
      peek_save_metadata(is_present(plain) ? plain : path_in(folder, file_name_of(RankPart{}, true)))
          .value_or(std::nullopt);
  return !first || (first->set == second->set && first->rank_digest == second->rank_digest);
}

bool has_saved_adapter(const std::string& folder) {
  return is_present(path_in(folder, "adapter_config.json")) &&
         (!is_present(path_in(folder, "config.json")) ||
          is_present(path_in(folder, index_in_place_of(adapter_file))));
}

}  // namespace fst
