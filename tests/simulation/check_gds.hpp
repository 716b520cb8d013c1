// Compares io/gds_abi.hpp with a vendor's header, at compile time.
#pragma once

#include <cstddef>
#include <type_traits>

#include "io/gds_abi.hpp"

namespace fst::test {

/// A vendor's type, with our structs in place of theirs. Each check says which those are.
template <class Theirs>
struct Ours {
  using Type = Theirs;
};

template <class Theirs>
struct Ours<Theirs*> {
  using Type = typename Ours<Theirs>::Type*;
};

template <class Result, class... Arguments>
struct Ours<Result(Arguments...)> {
  using Type = typename Ours<Result>::Type(typename Ours<Arguments>::Type...);
};

template <class Theirs>
constexpr bool has_our_size = sizeof(Theirs) == sizeof(typename Ours<Theirs>::Type) &&
                              alignof(Theirs) == alignof(typename Ours<Theirs>::Type);

template <class Theirs>
constexpr bool same_value(int ours, Theirs theirs) {
  return ours == static_cast<int>(theirs);
}

}  // namespace fst::test

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FST_SAME_MEMBER(Theirs, theirs, ours)                                     \
  static_assert(offsetof(Theirs, theirs) == offsetof(Ours<Theirs>::Type, ours) && \
                sizeof(Theirs{}.theirs) == sizeof(Ours<Theirs>::Type{}.ours))

// The name is taken after any macro has renamed the function, as cufile.h does for a second version of one.
#define FST_TEXT_OF(name) #name
#define FST_SAME_FUNCTION(prefix, theirs, ours)                                           \
  static_assert(std::is_same_v<Ours<decltype(&theirs)>::Type, decltype(ours)::Pointer> && \
                std::string_view(FST_TEXT_OF(theirs)).substr(std::string_view(prefix).size()) == ours.name)
// NOLINTEND(bugprone-macro-parentheses)
