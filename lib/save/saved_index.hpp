// The indexes by which other programs find a save's weights, or are kept from them.
#pragma once

#include <string>

#include "plan/layout.hpp"
#include "save/saved_set.hpp"

namespace fst {

/// The text of an index of an unsharded save, as transformers writes one.
std::string saved_index(const Layout& layout, const SavedSet& set);

}  // namespace fst
