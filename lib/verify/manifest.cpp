#include "verify/manifest.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <utility>

#include "checkpoint/file_name.hpp"
#include "checkpoint/paths.hpp"
#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"
#include "verify/fingerprint.hpp"

namespace fst {
namespace {

constexpr std::chrono::seconds longest_turn{30};  ///< of another process, at adding its ranks

std::vector<const Tensor*> in_manifest_order(std::span<const Tensor> tensors) {
  std::vector<const Tensor*> sorted;
  sorted.reserve(tensors.size());
  for (const Tensor& tensor : tensors) sorted.push_back(&tensor);
  std::ranges::sort(sorted, {}, [](const Tensor* tensor) { return manifest_key(*tensor); });
  return sorted;
}

bool is_for_another_process(const Layout& layout, unsigned rank) {
  return rank < layout.tp && !std::ranges::binary_search(layout.ranks, rank);
}

/// The same text for settings that differ only in order or letter case.
std::string describe_settings(const Settings& settings) {
  std::map<std::string, std::string> sorted;
  for (const auto& [name, value] : settings) sorted[lower(name)] = lower(value);
  std::vector<std::string> words;
  words.reserve(sorted.size());
  for (const auto& [name, value] : sorted) {
    words.push_back(
        printable(value == "true" ? fmt::format("--{}", name) : fmt::format("--{} {}", name, value)));
  }
  return words.empty() ? "default options" : join(words, " ");
}

/// How a loaded tensor differs from its record; empty if it doesn't.
std::string difference_from(const ManifestEntry& entry, const Tensor& tensor) {
  if (entry.dtype != tensor.dtype || !std::ranges::equal(entry.shape, tensor.shape)) {
    return fmt::format("{} {}, recorded as {} {}", name_of(tensor.dtype), format_shape(tensor.shape),
                       name_of(entry.dtype), format_shape(entry.shape));
  }
  if (tensor.crc32 == entry.crc32) return {};
  return fmt::format("crc32 {:08x}, recorded as {:08x}", tensor.crc32.value(), entry.crc32);
}

/// Counts the tensors that differ in one way, and keeps a line for the first hundred.
struct ManifestFaults {
  std::string_view kind;
  std::uint64_t count = 0;
  std::string lines;

  static constexpr std::uint64_t most_shown = 100;

  void add(std::string_view text) {
    if (++count <= most_shown) lines += fmt::format("\n  {:8} {}", kind, text);
  }
  [[nodiscard]] std::string listed() const {
    return count <= most_shown ? lines
                               : fmt::format("{}\n  {:8} and {} more", lines, kind, count - most_shown);
  }
};

/// What other processes of the job have put into the manifest. One that can't be read, or has other
/// settings or another fingerprint, is left from another load, and is replaced.
Manifest manifest_of_other_ranks(const std::string& path, const Layout& layout,
                                 std::string_view fingerprint) {
  try {
    Manifest manifest =
        read_manifest_file(path, [&](unsigned rank) { return is_for_another_process(layout, rank); });
    if (manifest.fingerprint == fingerprint &&
        describe_settings(manifest.settings) == describe_settings(layout.settings))
      return manifest;
  } catch (const Error& error) {
    if (error.failure() != Failure::usage) throw;
  }
  return {};
}

/// Ends the report's line about a manifest that several processes write.
std::string describe_absent_ranks(std::span<const ManifestEntry> entries, const Layout& layout) {
  std::vector<std::string> absent;
  for (unsigned rank = 0; rank < layout.tp; ++rank) {
    if (!std::ranges::binary_search(layout.ranks, rank) &&
        !std::ranges::binary_search(entries, rank, {}, &ManifestEntry::rank))
      absent.push_back(std::to_string(rank));
  }
  if (absent.empty()) return fmt::format(", which has all {} ranks", layout.tp);
  return fmt::format(", which still lacks {} {}", absent.size() > 1 ? "ranks" : "rank",
                     join(absent, ", ", 8));
}

}  // namespace

Manifest read_manifest(const Options& options, const Catalog& catalog, const Layout& layout) {
  Manifest manifest =
      read_manifest_file(options.check, [&](unsigned rank) { return !is_for_another_process(layout, rank); });
  // Saved ranks have the settings of their save in their bytes, so only the checksums can tell.
  if (catalog.saved_tp != 0 || catalog.save_metadata) return manifest;
  const std::string recorded = describe_settings(manifest.settings);
  Settings settings = layout.settings;
  if (manifest.of_release_0_1)
    std::erase(settings, Settings::value_type("guess", "true"));  // it always guessed
  if (const std::string current = describe_settings(settings); recorded != current) {
    fail(Failure::usage,
         "{} was written with {}, but this load has {}, which gives other bytes. Use the same options, or "
         "write a manifest for these.",
         printable(options.check), recorded, current);
  }
  return manifest;
}

bool is_manifest_of_release_0_1(const std::string& path) {
  return read_manifest_file(path, [](unsigned) { return false; }).of_release_0_1;
}

std::string check_manifest(const Manifest& manifest, std::span<const Tensor> tensors, const Layout& layout,
                           const Options& options) {
  ManifestFaults changed{"changed"};
  ManifestFaults missing{"missing"};
  ManifestFaults extra{"extra"};
  const auto label = [&](const auto& item) { return label_of(layout, item.name, item.rank); };
  const Selection selection(options);
  auto entry = manifest.entries.begin();
  const auto pass_entries_before = [&](std::optional<ManifestKey> key) {
    for (; entry != manifest.entries.end() && (!key || manifest_key(*entry) < *key); ++entry) {
      if (!is_left_out(layout, selection, std::string(entry->name))) missing.add(label(*entry));
    }
  };
  for (const Tensor* tensor : in_manifest_order(tensors)) {
    pass_entries_before(manifest_key(*tensor));
    if (entry == manifest.entries.end() || manifest_key(*entry) != manifest_key(*tensor)) {
      extra.add(label(*tensor));
    } else if (const std::string difference = difference_from(*entry++, *tensor); !difference.empty()) {
      changed.add(fmt::format("{}: {}", label(*tensor), difference));
    }
  }
  pass_entries_before(std::nullopt);

  if (changed.count + missing.count + extra.count == 0) {
    const std::size_t left_out = manifest.entries.size() + manifest.entries_passed_over - tensors.size();
    return fmt::format(
        "{} equal to the manifest {}{}", format_count(tensors.size(), "tensor"), printable(manifest.path),
        left_out > 0 ? fmt::format(", which lists {} more that were not chosen", left_out) : "");
  }
  fail(Failure::integrity,
       "the tensors differ from the manifest {}: {} changed, {} missing, {} extra.{}{}{}\nDownload the "
       "checkpoint again or, if the change is meant, write a new manifest.",
       printable(manifest.path), changed.count, missing.count, extra.count, changed.listed(),
       missing.listed(), extra.listed());
}

void check_manifest_target(const Options& options) {
  const std::string& path = options.write_manifest;
  if (classify_name(file_name_of(path))) {
    fail(Failure::usage,
         "{} is a name for a checkpoint's file. Give --write-manifest another, such as manifest.json.",
         printable(path));
  }
  const auto made_by_save = [&](const std::string& folder) {
    std::error_code ignored;
    const auto resolved = [&](const std::string& text) {
      return (std::filesystem::weakly_canonical(std::filesystem::absolute(text, ignored), ignored) / "")
          .string();
    };
    return !options.save.empty() && resolved(options.save).starts_with(resolved(folder));
  };
  if (is_folder(path) || made_by_save(path))
    fail(Failure::usage, "{} is a folder. Give --write-manifest a file's name.", printable(path));
  if (!is_folder(folder_of(path)) && !made_by_save(folder_of(path))) {
    fail(Failure::system, "{}: cannot write: its folder doesn't exist. Create it, or choose another place.",
         printable(path));
  }
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return;

  // Going by content protects the checkpoint's files under any name, the extensionless blobs of a cache too.
  const File file = File::open(path, Failure::system);
  std::string start(std::min(file.identity().size, 4 * KiB), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  const bool is_manifest = start.find('\0') == std::string::npos &&
                           lower(start).find(fmt::format("\"{}\"", manifest_format)) != std::string::npos;
  if (!is_manifest && !trim(start).empty()) {
    fail(Failure::usage,
         "{} exists and is not a manifest, so it is not overwritten. Remove it, or give --write-manifest "
         "another name.",
         printable(path));
  }
}

std::string write_manifest(std::span<const Tensor> tensors, const Catalog& catalog, const Layout& layout,
                           const Options& options) {
  check_manifest_target(options);
  const std::string& path = options.write_manifest;
  // A launcher gives every process the same options, so they take turns to add their ranks to one file.
  std::error_code ignored;
  const bool takes_turns = !layout.has_all_ranks() && !std::filesystem::is_other(path, ignored);
  const std::string fingerprint = takes_turns ? fmt::format("{:08x}", fingerprint_of(catalog, options)) : "";
  const File lock = takes_turns ? lock_file(path, longest_turn) : File();
  Manifest manifest;
  std::vector<ManifestEntry>& entries = manifest.entries;
  try {
    if (takes_turns) manifest = manifest_of_other_ranks(path, layout, fingerprint);
    entries.reserve(entries.size() + tensors.size());
    for (const Tensor& tensor : tensors)
      entries.push_back({tensor.name, tensor.shape, tensor.rank, tensor.dtype, tensor.crc32.value()});
    std::ranges::sort(entries, {}, manifest_key<ManifestEntry>);
    write_manifest_file(path, layout.settings, fingerprint, entries);
  } catch (...) {
    if (takes_turns) remove_if_empty(lock);
    throw;
  }
  return fmt::format("wrote a manifest of {} to {}{}", format_count(entries.size(), "tensor"),
                     printable(path), layout.has_all_ranks() ? "" : describe_absent_ranks(entries, layout));
}

}  // namespace fst
