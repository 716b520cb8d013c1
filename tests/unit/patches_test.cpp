#include "plan/patches.hpp"

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "support/catch.hpp"

namespace fst::test {
namespace {

constexpr std::uint64_t patched_elements = 360;

/// Where each element goes. Fails if the patches give one twice.
std::map<std::uint64_t, std::uint64_t> pairs_of(const std::vector<Patch>& patches) {
  std::map<std::uint64_t, std::uint64_t> pairs;
  bool is_sound = true;
  for (const Patch& p : patches) {
    is_sound &= p.rows > 0 && p.cols > 0 && p.cols <= std::min(p.from_pitch, p.to_pitch);
    for (std::uint64_t i = 0; i < p.rows * p.cols; ++i) {
      const std::uint64_t row = i / p.cols;
      const std::uint64_t col = i % p.cols;
      is_sound &= pairs.emplace(p.from + (row * p.from_pitch) + col, p.to + (row * p.to_pitch) + col).second;
    }
  }
  REQUIRE(is_sound);
  return pairs;
}

Patch random_patch(std::mt19937_64& random) {
  constexpr std::uint64_t pitches[] = {6, 7, 12, 60, patched_elements};
  const auto below = [&](std::uint64_t limit) { return random() % limit; };
  Patch patch{.from_pitch = pitches[below(std::size(pitches))], .to = below(5)};
  patch.cols = below(3) == 0 ? patch.from_pitch : 1 + below(patch.from_pitch);
  patch.from = below(patched_elements - patch.cols + 1) / (1 + below(4));
  patch.rows = 1 + below(1 + ((patched_elements - patch.from - patch.cols) / patch.from_pitch));
  patch.to_pitch = patch.cols + below(2);
  return patch;
}

TEST_CASE("the overlap of two patches is that of their elements") {
  std::mt19937_64 random(1);
  for (int round = 0; round < 3000; ++round) {
    const Patch wanted = random_patch(random);
    const Patch held = random_patch(random);
    const bool keeps_rows = round % 2 == 0;
    std::map<std::uint64_t, std::uint64_t> expected;
    const auto in_copy = pairs_of({held});
    for (const auto& [from, to] : pairs_of({wanted})) {
      if (in_copy.contains(from)) expected[in_copy.at(from)] = to;
    }
    std::vector<Patch> patches;
    plan::append_overlap(wanted, held, keeps_rows, patches);
    REQUIRE(pairs_of(patches) == expected);
    REQUIRE(pairs_of(plan::joined(patches)) == expected);
    const auto lies_in_rows = [&](const Patch& part) {
      return part.to_pitch == wanted.to_pitch &&
             ((part.to - wanted.to) % wanted.to_pitch) + part.cols <= wanted.cols;
    };
    if (keeps_rows) REQUIRE(std::ranges::all_of(patches, lies_in_rows));
  }
}

TEST_CASE("neighbouring patches become one") {
  CHECK(plan::joined({{4, 2, 2, 8, 2, 4}, {4, 2, 0, 8, 0, 4}}) == std::vector<Patch>{{4, 4, 0, 8, 0, 4}});
  CHECK(plan::joined({{2, 3, 0, 8, 0, 3}, {2, 3, 16, 8, 6, 3}}) == std::vector<Patch>{{4, 3, 0, 8, 0, 3}});
  CHECK(plan::joined({{4, 2, 0, 4, 0, 4}, {4, 2, 2, 4, 2, 4}}) == std::vector{Patch::run(16, 0, 0)});
}

TEST_CASE("tiles cover a tensor once, or not at all if they miss an element") {
  std::mt19937_64 random(2);
  for (int round = 0; round < 20; ++round) {
    std::vector<plan::Tile> tiles;
    std::set<std::uint64_t> held;
    while (held.size() < patched_elements) {
      REQUIRE(!plan::cover_once(tiles, patched_elements));
      tiles.push_back({random_patch(random), static_cast<std::uint32_t>(tiles.size())});
      for (const auto& [from, to] : pairs_of({tiles.back().patch})) held.insert(from);
    }
    std::vector<Patch> cover;
    for (const plan::Tile& tile :
         plan::cover_once(tiles, patched_elements).value_or(std::vector<plan::Tile>())) {
      REQUIRE(std::ranges::includes(pairs_of({tiles[tile.source].patch}), pairs_of({tile.patch})));
      cover.push_back(tile.patch);
    }
    REQUIRE(pairs_of(cover).size() == patched_elements);
    REQUIRE(std::ranges::is_sorted(cover, {}, &Patch::from));
    REQUIRE(std::ranges::is_sorted(cover, {}, &Patch::from_end));
  }
}

}  // namespace
}  // namespace fst::test
