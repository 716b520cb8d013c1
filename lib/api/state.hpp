// What stands behind the public classes.
#pragma once

#include <mutex>
#include <unordered_map>

#include "fst/fst.hpp"
#include "load/copier.hpp"
#include "load/read_ahead.hpp"
#include "load/whole_load.hpp"

namespace fst::detail {

struct CheckpointState {
  std::shared_ptr<const Catalog> catalog;
  double seconds = 0;
};

struct PlanState : LoadPlan {};

struct ModelState {
  WholeLoad loaded;
  std::mutex mutex;
  /// Made on demand.
  std::unordered_map<unsigned, std::unordered_map<std::string_view, const Tensor*>> by_rank;
};

struct StreamState : ReadAhead {
  using ReadAhead::ReadAhead;
};

struct TransferState : Copier {
  using Copier::Copier;
};

}  // namespace fst::detail
