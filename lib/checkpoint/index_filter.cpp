#include "checkpoint/index_filter.hpp"

#include "checkpoint/listing.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

IndexFilter::IndexFilter(const Index& index, const std::string& index_path)
    : index_(index),
      where_(printable(index_path)),
      table_(index.entries),
      found_(index.entries.size()),
      outcomes_(index.files.size()) {
  for (std::size_t i = 0; i < index.entries.size(); ++i) {
    const std::optional<std::size_t> before = table_.put(i);
    if (!before) continue;
    found_[*before] = 1;  // the later entry stands for both
    const IndexEntry& earlier = index.entries[*before];
    if (earlier.file == index.entries[i].file) continue;
    fail(Failure::checkpoint, "{} takes tensor {} from both {} and {}. Remove the wrong entry.", where_,
         quote(earlier.name), quote(index.files[earlier.file]), quote(index.files[index.entries[i].file]));
  }
}

void IndexFilter::apply(std::size_t file, std::vector<SourceTensor>& tensors) {
  Outcome outcome;
  std::erase_if(tensors, [&](const SourceTensor& tensor) {
    const std::optional<std::size_t> entry = table_.find(tensor.name);
    if (!entry || index_.entries[*entry].file != file) {
      (entry ? outcome.stale : outcome.unindexed).push_back({tensor.name, file});
      return true;
    }
    found_[*entry] = 1;
    outcome.bytes += tensor.bytes;
    return false;
  });
  outcomes_[file] = std::move(outcome);
}

void IndexFilter::finish(Diagnostics& diagnostics) const {
  std::vector<std::string> absent;
  for (std::size_t i = 0; i < found_.size(); ++i) {
    if (found_[i] != 0) continue;
    const IndexEntry& entry = index_.entries[i];
    absent.push_back(fmt::format("{} is not in {}", quote(entry.name), printable(index_.files[entry.file])));
  }
  if (!absent.empty()) {
    fail(Failure::checkpoint,
         "{} lists {} missing from the files:{}\nThe index and the files may be of different revisions: "
         "download both again.",
         where_, format_count(absent.size(), "tensor"), list_lines(absent, 20));
  }

  Outcome all;
  for (const Outcome& outcome : outcomes_) {
    all.stale.insert(all.stale.end(), outcome.stale.begin(), outcome.stale.end());
    all.unindexed.insert(all.unindexed.end(), outcome.unindexed.begin(), outcome.unindexed.end());
    all.bytes += outcome.bytes;
  }
  const auto listed = [&](const std::vector<Skipped>& skipped) {
    std::vector<std::string> places;
    places.reserve(skipped.size());
    for (const auto& [tensor, file] : skipped)
      places.push_back(fmt::format("{} in {}", quote(tensor), printable(index_.files[file])));
    return join(places, ", ", 5);
  };
  if (!all.stale.empty()) {
    diagnostics.note("stale-tensors-skipped",
                     fmt::format("{}: skipped stale copies of {} that the index takes from another file: {}",
                                 where_, format_count(all.stale.size(), "tensor"), listed(all.stale)),
                     all.stale[0].tensor);
  }
  if (!all.unindexed.empty()) {
    diagnostics.note("unindexed-tensors-skipped",
                     fmt::format("{}: skipped {} not in the index: {}", where_,
                                 format_count(all.unindexed.size(), "tensor"), listed(all.unindexed)),
                     all.unindexed[0].tensor);
  }
  if (index_.total_size.value_or(all.bytes) != all.bytes) {
    diagnostics.note("index-size-differs",
                     fmt::format("{}: total_size says {} bytes, but the tensors have {}", where_,
                                 *index_.total_size, all.bytes));
  }
}

}  // namespace fst
