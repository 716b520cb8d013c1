#pragma once

#include "load/planning.hpp"

namespace fst {

/// A check of no tensor can't fail, and a save or a manifest of none would replace a good one. Throws Error
/// (usage) if the options ask for one of these, and choose no tensor on any rank.
void refuse_empty_choice(const LoadPlan& plan);

}  // namespace fst
