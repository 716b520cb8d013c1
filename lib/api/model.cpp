#include <algorithm>

#include "api/state.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

const Report& Model::report() const { return state_->loaded.report; }

std::span<const Tensor> Model::tensors() const { return state_->loaded.tensors; }

const Tensor* Model::find(std::string_view name, std::optional<unsigned> rank) const {
  const std::lock_guard lock(state_->mutex);
  const unsigned wanted = rank.value_or(state_->loaded.report.ranks.front().rank);
  const auto [entry, is_new] = state_->by_rank.try_emplace(wanted);
  if (is_new) {
    for (const Tensor& tensor : std::ranges::equal_range(state_->loaded.tensors, wanted, {}, &Tensor::rank)) {
      entry->second.emplace(tensor.name, &tensor);
    }
  }
  const auto found = entry->second.find(name);
  return found == entry->second.end() ? nullptr : found->second;
}

const Tensor& Model::at(std::string_view name, std::optional<unsigned> rank) const {
  if (const Tensor* tensor = find(name, rank)) return *tensor;
  fail(Failure::usage, "{}: rank {} has no tensor {}. --list shows the names.",
       printable(report().checkpoint), rank.value_or(report().ranks.front().rank), quote(name));
}

}  // namespace fst
