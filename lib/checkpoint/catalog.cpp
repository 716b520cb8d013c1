#include "checkpoint/catalog.hpp"

#include <algorithm>
#include <utility>

#include "checkpoint/discover.hpp"
#include "checkpoint/header.hpp"
#include "checkpoint/listing.hpp"
#include "checkpoint/name_table.hpp"
#include "checkpoint/paths.hpp"
#include "checkpoint/saved_ranks.hpp"
#include "sys/fail.hpp"
#include "sys/parallel.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// Cold headers wait for the disk, not for a CPU.
constexpr unsigned header_threads = 16;

void refuse_missing_files(const FileSet& set) {
  std::vector<std::string> missing;
  for (std::size_t i = 0; i < set.paths.size(); ++i) {
    const std::string& path = set.paths[i];
    if (is_missing(path)) missing.push_back(describe_missing(path, set.index ? set.index->files[i] : path));
  }
  if (missing.empty()) return;
  if (set.index) {
    fail(Failure::checkpoint, "{} names {}, of which {} missing:{}\nDownload the model again.{}",
         printable(set.index_path), format_count(set.paths.size(), "file"),
         missing.size() == 1 ? "1 is" : fmt::format("{} are", missing.size()), list_lines(missing), set.hint);
  }
  if (missing.size() == 1) {
    fail(Failure::checkpoint, "{}: no such file or folder. Check the path, or download it again.{}",
         missing[0], set.hint);
  }
  fail(Failure::checkpoint, "{} files are missing:{}\nCheck the paths, or download them again.{}",
       missing.size(), list_lines(missing), set.hint);
}

/// Tries every file, so that one run names all the bad ones, and in an order that doesn't depend on threads.
std::vector<Header> read_headers(const FileSet& set, const Options& options) {
  std::vector<Header> headers(set.paths.size());
  std::vector<std::string> faults(set.paths.size());
  parallel_for(headers.size(), header_threads, [&](std::size_t i, const std::stop_token&) {
    try {
      headers[i] = read_header(set.paths[i], options.allow_trailing_bytes);
      apply_stored_checksums(headers[i]);
    } catch (const Error& error) {
      if (error.failure() != Failure::checkpoint) throw;
      faults[i] = error.what();
    }
  });
  std::erase(faults, "");
  if (faults.empty()) return headers;
  refuse_missing_files(set);
  if (faults.size() == 1) throw Error(Failure::checkpoint, faults[0]);
  fail(Failure::checkpoint, "{} of {} files cannot be loaded:\n  {}", faults.size(), headers.size(),
       join(faults, "\n  ", 20));
}

/// Keeps of each file the tensors that the index takes from it.
void apply_index(const FileSet& set, const Index& index, std::vector<Header>& headers, Catalog& catalog) {
  const std::string where = printable(set.index_path);
  auto table = name_table_for(index.entries);
  std::vector<bool> settled(index.entries.size());
  for (std::size_t i = 0; i < index.entries.size(); ++i) {
    const std::optional<std::size_t> before = table.put(i);
    if (!before) continue;
    settled[*before] = true;
    if (index.entries[*before].file == index.entries[i].file) continue;
    fail(Failure::checkpoint, "{} takes tensor {} from both {} and {}. Remove the wrong entry.", where,
         quote(index.entries[i].name), quote(index.files[index.entries[*before].file]),
         quote(index.files[index.entries[i].file]));
  }

  std::vector<std::string> stale;
  std::vector<std::string> unindexed;
  std::uint64_t total_size = 0;
  for (std::size_t file = 0; file < headers.size(); ++file) {
    std::erase_if(headers[file].tensors, [&](const SourceTensor& tensor) {
      const std::optional<std::size_t> entry = table.find(tensor.name);
      if (!entry || index.entries[*entry].file != file) {
        (entry ? stale : unindexed)
            .push_back(fmt::format("{} in {}", quote(tensor.name), printable(index.files[file])));
        return true;
      }
      settled[*entry] = true;
      total_size += tensor.bytes;
      return false;
    });
  }

  std::vector<std::string> absent;
  for (std::size_t i = 0; i < index.entries.size(); ++i) {
    if (settled[i]) continue;
    absent.push_back(fmt::format("{} is not in {}", quote(index.entries[i].name),
                                 printable(index.files[index.entries[i].file])));
  }
  if (!absent.empty()) {
    fail(Failure::checkpoint,
         "{} lists {} missing from the files:\n  {}\nThe index and the files may be of different revisions: "
         "download "
         "both again.",
         where, format_count(absent.size(), "tensor"), join(absent, "\n  ", 20));
  }
  if (!stale.empty()) {
    catalog.notes.push_back(
        fmt::format("{}: skipped stale copies of {} that the index takes from another file: {}", where,
                    format_count(stale.size(), "tensor"), join(stale, ", ", 5)));
  }
  if (!unindexed.empty()) {
    catalog.notes.push_back(fmt::format("{}: skipped {} not in the index: {}", where,
                                        format_count(unindexed.size(), "tensor"), join(unindexed, ", ", 5)));
  }
  if (index.total_size.value_or(total_size) != total_size) {
    catalog.notes.push_back(fmt::format("{}: total_size says {} bytes, but the tensors have {}", where,
                                        *index.total_size, total_size));
  }
}

void add_to_catalog(std::vector<Header>& headers, const std::string& prefix, Catalog& catalog) {
  std::size_t count = 0;
  for (const Header& header : headers) count += header.tensors.size();
  if (catalog.tensors.empty()) catalog.tensors.reserve(count);
  for (Header& header : headers) {
    for (SourceTensor& tensor : header.tensors) {
      tensor.file = catalog.files.size();
      if (!prefix.empty()) tensor.name.insert(0, prefix);
      catalog.tensors.push_back(std::move(tensor));
    }
    catalog.files.push_back(std::move(header.file));
    std::ranges::move(header.warnings, std::back_inserter(catalog.warnings));
  }
}

void refuse_repeated_names(const Catalog& catalog) {
  auto table = name_table_for(catalog.tensors);
  for (std::size_t i = 0; i < catalog.tensors.size(); ++i) {
    const SourceTensor& tensor = catalog.tensors[i];
    const std::optional<std::size_t> before = table.put(i);  // ranks ascend, so only the latest can clash
    if (!before || catalog.tensors[*before].rank != tensor.rank) continue;
    fail(Failure::checkpoint,
         "tensor {} is in both {} and {}, and no index says which is right. Remove the stale file, or name "
         "only "
         "the files to load.",
         quote(tensor.name), printable(catalog.files[catalog.tensors[*before].file].path),
         printable(catalog.files[tensor.file].path));
  }
}

}  // namespace

Catalog open_catalog(const std::vector<std::string>& paths, const Options& options) {
  Catalog catalog;
  std::vector<FileSet> sets = discover_files(paths, options, catalog);
  for (FileSet& set : sets) {
    std::optional<SavedRanks> ranks;
    if (set.saved_ranks) {
      if (sets.size() > 1)
        fail(Failure::usage, "saved ranks cannot be loaded with other files. Give their folder alone.");
      set.paths = ranks.emplace(set.paths, options).paths();
    }
    std::vector<Header> headers = read_headers(set, options);
    if (ranks) ranks->check(headers, catalog);
    if (set.index) apply_index(set, *set.index, headers, catalog);
    add_to_catalog(headers, set.prefix, catalog);
  }
  const bool known_unique = catalog.files.size() == 1 || (sets.size() == 1 && sets[0].index);
  if (!known_unique) refuse_repeated_names(catalog);
  return catalog;
}

}  // namespace fst
