#include "checkpoint/saved_ranks.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "checkpoint/crc_text.hpp"
#include "checkpoint/file_name.hpp"
#include "checkpoint/listing.hpp"
#include "checkpoint/name_table.hpp"
#include "checkpoint/paths.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::uint64_t saved_format_version = 1;

/// What --save records of a file's place in its checkpoint.
struct Stamp {
  unsigned tp = 0;
  RankPart place;
  unsigned parts = 0;
  std::string set;
  std::string rank_digest;
};

[[noreturn]] void refuse_stamp(const Header& header, std::string_view cause) {
  fail(Failure::checkpoint, "{}: {}. Save the ranks again from the original checkpoint.",
       printable(header.file.path), cause);
}

const std::string* metadata_value(const Header& header, std::string_view name) {
  const auto found = std::find_if(header.metadata.rbegin(), header.metadata.rend(),
                                  [&](const MetadataEntry& entry) { return entry.name == name; });
  return found == header.metadata.rend() ? nullptr : &found->value;
}

std::optional<Stamp> stamp_of(const Header& header) {
  if (metadata_value(header, "fst.version") == nullptr) return std::nullopt;
  const auto text = [&](std::string_view name) {
    const std::string* value = metadata_value(header, name);
    if (value == nullptr || value->empty()) refuse_stamp(header, fmt::format("its metadata has no {}", name));
    return *value;
  };
  const auto number = [&](std::string_view name, std::uint64_t least, std::uint64_t most = INT32_MAX) {
    const std::optional<std::uint64_t> value = parse_unsigned(text(name));
    if (!value || *value < least || *value > most) {
      refuse_stamp(header,
                   fmt::format("its metadata has {} for {}, which is not possible", quote(text(name)), name));
    }
    return static_cast<unsigned>(*value);
  };
  if (const unsigned version = number("fst.version", 1); version > saved_format_version) {
    fail(Failure::checkpoint,
         "{} was saved in format version {}, newer than the {} that this fst reads. Upgrade fst.",
         printable(header.file.path), version, saved_format_version);
  }
  const unsigned tp = number("fst.tp", 1);
  const unsigned parts = number("fst.parts", 1);
  return Stamp{tp,
               {number("fst.rank", 0, tp - 1), number("fst.part", 0, parts - 1)},
               parts,
               text("fst.set"),
               text("fst.rank_digest")};
}

RankPart place_of(const std::string& path) { return rank_part_in(file_name_of(path)).value_or(RankPart()); }

[[noreturn]] void refuse_mixture(const std::string& one, const std::string& other) {
  fail(Failure::checkpoint,
       "{} and {} come from different saves. Remove the stale files, or save the ranks again into an empty "
       "folder.",
       printable(one), printable(other));
}

bool same_save(const std::optional<Stamp>& one, const std::optional<Stamp>& other) {
  if (!one || !other) return !one && !other;
  const bool same_rank = one->place.rank == other->place.rank;
  return one->set == other->set && one->tp == other->tp &&
         (!same_rank || (one->rank_digest == other->rank_digest && one->parts == other->parts));
}

/// Nothing if the file is damaged, which is for the process that loads it to report.
std::optional<std::optional<Stamp>> peek_stamp(const std::string& path) {
  try {
    return stamp_of(read_header(path, true));
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// The rank that was asked for or, where a launcher started a process for each rank, this process's.
std::optional<unsigned> own_rank(const std::string& any_file, const Options& options) {
  const std::optional<Launcher> launcher = find_launcher();
  if (options.rank || !launcher) return options.rank;
  const std::optional<Stamp> stamp = peek_stamp(any_file).value_or(std::nullopt);
  const unsigned tp = stamp ? stamp->tp : options.tp;
  return tp > 1 && tp == launcher->world_size ? std::optional(launcher->rank) : std::nullopt;
}

struct PartsFound {
  std::set<unsigned> present;
  unsigned expected = 0;
  std::size_t tensors = 0;
};

/// vLLM doesn't record the number of parts, but gives every rank the same names.
void expect_parts_of_fullest_rank(std::map<unsigned, PartsFound>& found) {
  const auto fullest =
      std::ranges::max_element(found, {}, [](const auto& rank) { return rank.second.tensors; });
  for (auto& [rank, parts] : found) {
    if (parts.tensors < fullest->second.tensors)
      parts.expected = std::max(parts.expected, fullest->second.expected);
  }
}

void check_complete(const std::map<unsigned, PartsFound>& found, unsigned first_rank, unsigned end_rank,
                    const Catalog& catalog) {
  std::vector<std::string> missing;
  for (unsigned rank = first_rank; rank < end_rank && missing.size() <= most_missing_shown; ++rank) {
    const auto parts = found.find(rank);
    if (parts == found.end()) {
      missing.push_back(fmt::format("all of rank {0} (model-rank-{0}-part-*.safetensors)", rank));
      continue;
    }
    for (unsigned part = 0; part < parts->second.expected && missing.size() <= most_missing_shown; ++part) {
      if (parts->second.present.contains(part)) continue;
      missing.push_back(fmt::format("model-rank-{}-part-{}.safetensors", rank, part));
    }
  }
  if (missing.empty()) return;
  fail(Failure::checkpoint,
       "{} is saved for {}, and these are missing:{}\nCopy them there or save them again{}.",
       printable(catalog.folder), format_count(catalog.saved_tp, "rank"), list_lines(missing),
       end_rank - first_rank > 1 ? ", or choose a complete rank with --rank" : "");
}

}  // namespace

void apply_stored_checksums(Header& header) {
  if (!stamp_of(header)) return;
  NameTable table(header.metadata);
  for (std::size_t i = 0; i < header.metadata.size(); ++i) table.put(i);
  std::string key;
  for (SourceTensor& tensor : header.tensors) {
    const std::optional<std::size_t> entry = table.find(key.assign("fst.crc32.").append(tensor.name));
    if (entry) tensor.stored_crc = parse_crc(header.metadata[*entry].value);
    if (!tensor.stored_crc)
      refuse_stamp(header, fmt::format("tensor {} has no valid stored checksum", quote(tensor.name)));
  }
}

SavedRanks::SavedRanks(std::vector<std::string> paths, const Options& options)
    : given_tp_(options.tp), rank_(own_rank(paths[0], options)) {
  std::multimap<RankPart, std::string> by_place;
  for (std::string& path : paths) {
    const RankPart place = place_of(path);
    by_place.emplace(place, std::move(path));
  }
  for (auto& [place, path] : by_place) {
    if (ranks_found_.empty() || ranks_found_.back() != place.rank) ranks_found_.push_back(place.rank);
    if (place.rank == rank_.value_or(place.rank)) {
      wanted_.push_back(std::move(path));
    } else if (witness_.empty()) {
      witness_ = std::move(path);
    }
  }
}

/// vLLM doesn't record the number of ranks.
unsigned SavedRanks::guess_tp(Catalog& catalog) const {
  const unsigned found = ranks_found_.back() + 1;
  const bool one_nodes_share = ranks_found_.size() == 1 || ranks_found_.size() < found;
  if (!rank_ || !one_nodes_share || given_tp_ <= found) return found;
  catalog.notes.push_back(
      fmt::format("the files don't record how many ranks there are; taking it to be {}", given_tp_));
  return given_tp_;
}

void SavedRanks::check(std::vector<Header>& headers, Catalog& catalog) const {
  std::optional<Stamp> previous;
  std::map<unsigned, PartsFound> found;
  for (std::size_t i = 0; i < headers.size(); ++i) {
    const RankPart place = place_of(wanted_[i]);
    std::optional<Stamp> stamp = stamp_of(headers[i]);
    if (stamp && stamp->place != place) {
      refuse_stamp(headers[i], fmt::format("it was saved as part {} of rank {}, and has been renamed",
                                           stamp->place.part, stamp->place.rank));
    }
    if (i > 0 && !same_save(previous, stamp)) refuse_mixture(wanted_[i - 1], wanted_[i]);
    found[place.rank].present.insert(place.part);
    found[place.rank].expected = stamp ? stamp->parts : place.part + 1;
    found[place.rank].tensors += headers[i].tensors.size();
    for (SourceTensor& tensor : headers[i].tensors) tensor.rank = place.rank;
    previous = std::move(stamp);
  }
  if (!previous) expect_parts_of_fullest_rank(found);

  // With a process a rank, nobody reads every file. If each compares its own with the first of the others,
  // one of them notices any mixture.
  if (!witness_.empty() && (previous || headers.empty())) {
    std::optional<Stamp> witness = peek_stamp(witness_).value_or(previous);
    if (!headers.empty() && !same_save(previous, witness)) refuse_mixture(witness_, wanted_[0]);
    previous = std::move(witness);
  }

  catalog.saved_tp = previous ? previous->tp : guess_tp(catalog);
  catalog.only_rank = rank_;
  if (rank_ >= catalog.saved_tp) {
    fail(Failure::usage, "{} is saved for {}, so it has no rank {}. Choose a rank from 0 to {}.",
         printable(catalog.folder), format_count(catalog.saved_tp, "rank"), *rank_, catalog.saved_tp - 1);
  }
  check_complete(found, rank_.value_or(0), rank_ ? *rank_ + 1 : catalog.saved_tp, catalog);
}

}  // namespace fst
