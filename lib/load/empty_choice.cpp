#include "load/empty_choice.hpp"

#include <algorithm>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

std::vector<std::string> options_that_need_tensors(const Options& options) {
  std::vector<std::string> given;
  if (!options.check.empty()) given.emplace_back("--check");
  if (options.check_finite) given.emplace_back("--check-finite");
  if (options.verify == Verify::full) given.emplace_back("--verify full");
  if (!options.write_manifest.empty()) given.emplace_back("--write-manifest");
  if (!options.save.empty()) given.emplace_back("--save");
  return given;
}

bool chooses_any(const Selection& selection, const Catalog& catalog) {
  return std::ranges::any_of(catalog.tensors,
                             [&](const SourceTensor& tensor) { return selection.chooses(tensor.name); });
}

/// Ranks that were saved with --ep have different experts. Those whose files aren't here can't be asked.
bool chooses_from_another_saved_rank(const Selection& selection, const Catalog& catalog, Options options) {
  if (!catalog.only_rank) return chooses_any(selection, catalog);
  for (unsigned rank = 0; rank < catalog.saved_tp; ++rank) {
    options.rank = rank;
    try {
      if (chooses_any(selection, open_folder_again(catalog, options))) return true;
    } catch (const Error& error) {
      if (error.failure() == Failure::system) throw;
    }
  }
  return false;
}

}  // namespace

void refuse_empty_choice(const LoadPlan& plan) {
  // A rank may have none of the chosen experts. The conversions, `none` among them, are the whole model's.
  if (!plan.layout.outputs.empty() || !plan.layout.conversions.empty()) return;
  const Catalog& catalog = *plan.setup.catalog;
  const Options& options = plan.setup.options;
  const std::vector<std::string> given = options_that_need_tensors(options);
  const Selection selection(options);
  const bool has_nothing_to_choose = catalog.tensors.empty() && selection.chooses_everything();
  if (given.empty() || has_nothing_to_choose) return;
  if (keeps_saved_ranks(catalog, options) && chooses_from_another_saved_rank(selection, catalog, options))
    return;
  fail(Failure::usage,
       "The options choose no tensor of {}, so there is nothing for {} to do. Change --include, --exclude or "
       "the names; --dry-run --list shows what there is.",
       printable(catalog.label), join(given, " or "));
}

}  // namespace fst
