#include "load/claims.hpp"

#include <algorithm>
#include <queue>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// The usual reason for interleaved rows: different columns of one matrix. Seeing that takes no look at the
/// rows.
bool are_separate_columns(const std::vector<Claim>& claims) {
  const auto pitched = std::ranges::find_if(claims, [](const Claim& claim) { return claim.memory.rows > 1; });
  if (pitched == claims.end()) return false;
  const std::uint64_t pitch = pitched->memory.pitch;
  std::vector<Range> columns;
  for (const auto& [memory, tensor] : claims) {
    if (memory.rows > 1 && memory.pitch != pitch) return false;
    columns.push_back({memory.offset % pitch, (memory.offset % pitch) + memory.row_bytes});
  }
  std::ranges::sort(columns, {}, &Range::begin);
  columns.push_back({columns.front().begin + pitch, 0});  // the last may wrap round to the first
  return std::ranges::adjacent_find(columns, [](Range a, Range b) { return a.end > b.begin; }) ==
         columns.end();
}

}  // namespace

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
  if (claims.size() == 1 || are_separate_columns(claims)) return;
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

void Claims::add(const Device& device, std::vector<Claim> claims) {
  check_device(device, claims);
  const auto by_address = [](const Claim& claim) { return claim.memory.offset; };
  std::ranges::sort(claims, {}, by_address);

  // Earlier groups that the new claims reach into are made anew with them.
  std::vector<std::map<std::uint64_t, Group>::iterator> reached;
  for (const Claim& claim : claims) {
    auto group = groups_.upper_bound(claim.memory.offset);
    if (group != groups_.begin() && std::prev(group)->second.end > claim.memory.offset) --group;
    if (!reached.empty() && group != groups_.end() && group->first <= reached.back()->first)
      group = std::next(reached.back());
    for (; group != groups_.end() && group->first < claim.memory.end(); ++group) reached.push_back(group);
  }
  for (const auto& group : reached)
    claims.insert(claims.end(), group->second.claims.begin(), group->second.claims.end());
  if (!reached.empty()) std::ranges::sort(claims, {}, by_address);

  std::vector<Group> fresh;
  for (const Claim& claim : claims) {
    if (fresh.empty() || fresh.back().end <= claim.memory.offset) fresh.emplace_back();
    fresh.back().end = std::max(fresh.back().end, claim.memory.end());
    fresh.back().claims.push_back(claim);
  }
  for (const Group& group : fresh) check_rows(group.claims);

  for (const auto& group : reached) groups_.erase(group);
  for (Group& group : fresh) {
    const std::uint64_t begin = group.claims.front().memory.offset;
    groups_.emplace(begin, std::move(group));
  }
}

}  // namespace fst
