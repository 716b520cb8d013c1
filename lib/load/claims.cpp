#include "load/claims.hpp"

#include <algorithm>
#include <queue>
#include <utility>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

bool Claims::Columns::admit(const Extent& memory) const {
  if (pitch == 0 || (memory.rows > 1 && memory.pitch != pitch) || memory.row_bytes > pitch) return false;
  if (ends.empty()) return true;
  const std::uint64_t begin = memory.offset % pitch;
  const auto next = ends.lower_bound(begin);
  const std::uint64_t next_begin = next != ends.end() ? next->first : ends.begin()->first + pitch;
  const bool clears_previous =
      next != ends.begin() ? std::prev(next)->second <= begin : ends.rbegin()->second <= begin + pitch;
  return clears_previous && begin + memory.row_bytes <= next_begin;
}

void Claims::check_device(const Device& device, const std::vector<Claim>& claims) const {
  std::vector<std::byte*> ends;
  ends.reserve(2 * claims.size());
  for (const auto& [memory, tensor] : claims) {
    ends.push_back(reinterpret_cast<std::byte*>(memory.offset));
    ends.push_back(reinterpret_cast<std::byte*>(memory.end() - 1));
  }
  const auto foreign = device.find_foreign(ends);
  if (!foreign) return;
  fail(Failure::usage,
       "{}: the destination of tensor {} is not writable memory of {}, at {}. Name the device that it lies "
       "on, and check its size.",
       printable(checkpoint_), quote(claims[*foreign / 2].tensor), name_of(device.info().id),
       static_cast<void*>(ends[*foreign]));
}

/// Walks all the rows in the order of their addresses.
void Claims::check_rows(const std::vector<Claim>& claims) const {
  using NextRow = std::pair<std::uint64_t, const Claim*>;
  std::priority_queue<NextRow, std::vector<NextRow>, std::greater<>> rows;
  for (const Claim& claim : claims) rows.emplace(claim.memory.offset, &claim);
  const Claim* previous = &claims.front();
  for (std::uint64_t written_to = 0; !rows.empty();) {
    const auto [address, claim] = rows.top();
    rows.pop();
    if (address < written_to) {
      fail(Failure::usage,
           "{}: the destinations of tensors {} and {} overlap, at {:#x}. Give each byte one copy, or wait "
           "for the "
           "first before adding the second.",
           printable(checkpoint_), quote(previous->tensor), quote(claim->tensor), address);
    }
    previous = claim;
    written_to = address + claim->memory.row_bytes;
    if (written_to < claim->memory.end()) rows.emplace(address + claim->memory.pitch, claim);
  }
}

std::vector<Claims::Merger> Claims::merge_spans(const std::vector<Claim>& sorted) {
  std::vector<Merger> mergers;
  auto group = groups_.end();  // the first that the last merger has not taken
  for (const Claim& claim : sorted) {
    const Range span{claim.memory.offset, claim.memory.end()};
    if (mergers.empty() || mergers.back().span.end <= span.begin) {
      mergers.push_back({span});
      group = groups_.upper_bound(span.begin);
      if (group != groups_.begin() && std::prev(group)->second.end > span.begin) --group;
    }
    Merger& merger = mergers.back();
    merger.added.push_back(claim);
    merger.span.end = std::max(merger.span.end, span.end);
    for (; group != groups_.end() && group->first < merger.span.end; ++group) {
      merger.span = {std::min(merger.span.begin, group->first), std::max(merger.span.end, group->second.end)};
      merger.replaced.push_back(group);
    }
  }
  return mergers;
}

void Claims::check_overlap(Merger& merger) const {
  // The largest group of columns is asked and not gone through, so that adding a column at a time stays
  // linear.
  for (const auto& entry : merger.replaced) {
    Group& group = entry->second;
    if (group.columns.pitch != 0 &&
        (merger.kept == nullptr || group.claims.size() > merger.kept->claims.size()))
      merger.kept = &group;
  }
  std::vector<Claim>& added = merger.added;
  for (const auto& entry : merger.replaced) {
    if (&entry->second != merger.kept)
      added.insert(added.end(), entry->second.claims.begin(), entry->second.claims.end());
  }
  if (merger.kept == nullptr && added.size() == 1) return;

  const auto pitched = std::ranges::find_if(added, [](const Claim& claim) { return claim.memory.rows > 1; });
  Columns& columns = merger.columns;
  columns.pitch = merger.kept != nullptr ? merger.kept->columns.pitch
                                         : (pitched != added.end() ? pitched->memory.pitch : 0);
  const auto takes_own_columns = [&](const Claim& claim) {
    const Extent& memory = claim.memory;
    if (!columns.admit(memory) || (merger.kept != nullptr && !merger.kept->columns.admit(memory)))
      return false;
    columns.ends[memory.offset % columns.pitch] = (memory.offset % columns.pitch) + memory.row_bytes;
    return true;
  };
  if (std::ranges::all_of(added, takes_own_columns)) return;

  if (const Group* kept = std::exchange(merger.kept, nullptr))
    added.insert(added.end(), kept->claims.begin(), kept->claims.end());
  columns = {};
  check_rows(added);
}

void Claims::add(const Device& device, std::vector<Claim> claims) {
  check_device(device, claims);
  std::ranges::sort(claims, {}, [](const Claim& claim) { return claim.memory.offset; });
  std::vector<Merger> mergers = merge_spans(claims);
  for (Merger& merger : mergers) check_overlap(merger);

  for (Merger& merger : mergers) {
    Group group = merger.kept != nullptr ? std::move(*merger.kept) : Group{};
    group.end = merger.span.end;
    group.claims.insert(group.claims.end(), merger.added.begin(), merger.added.end());
    group.columns.pitch = merger.columns.pitch;
    group.columns.ends.merge(merger.columns.ends);
    for (const auto& entry : merger.replaced) groups_.erase(entry);
    groups_.emplace(merger.span.begin, std::move(group));
  }
}

}  // namespace fst
