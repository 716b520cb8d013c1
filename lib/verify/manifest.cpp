#include "verify/manifest.hpp"

#include <algorithm>
#include <cctype>
#include <exception>
#include <filesystem>
#include <functional>
#include <map>
#include <utility>

#include "checkpoint/crc_text.hpp"
#include "checkpoint/file_name.hpp"
#include "checkpoint/paths.hpp"
#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/json_writer.hpp"
#include "sys/machine.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"
#include "verify/fingerprint.hpp"

namespace fst {
namespace {

constexpr std::string_view manifest_format = "fst-manifest";
constexpr std::uint64_t manifest_version = 1;
/// Release 0.1 recorded none. Options that cut or convert tensors can give other bytes since then.
constexpr std::uint64_t planner_number = 2;
constexpr std::chrono::seconds longest_turn{30};  ///< of another process, at adding its ranks

using ManifestKey = std::pair<unsigned, std::string_view>;

template <class Item>
ManifestKey manifest_key(const Item& item) {
  return {item.rank, item.name};
}

std::vector<const Tensor*> in_manifest_order(std::span<const Tensor> tensors) {
  std::vector<const Tensor*> sorted;
  sorted.reserve(tensors.size());
  for (const Tensor& tensor : tensors) sorted.push_back(&tensor);
  std::ranges::sort(sorted, {}, [](const Tensor* tensor) { return manifest_key(*tensor); });
  return sorted;
}

[[noreturn]] void refuse_manifest(const std::string& path, std::string_view cause) {
  fail(Failure::usage, "{}: {}. Restore the manifest, or write it again with --write-manifest.",
       printable(path), cause);
}

/// The result points into `json` and `shape`.
ManifestEntry parse_manifest_entry(const Json& json, std::size_t position, const std::string& path,
                                   std::vector<std::uint64_t>& shape) {
  const Json* name = json.find("name");
  if (name == nullptr || !name->is(Json::Type::string)) {
    refuse_manifest(path, fmt::format("tensor number {} has no name", position + 1));
  }
  const auto require = [&](bool valid, std::string_view key) {
    if (!valid) refuse_manifest(path, fmt::format("tensor {} has no valid {}", quote(name->text), key));
  };
  const auto field = [&](std::string_view key, Json::Type type) -> const Json& {
    const Json* value = json.find(key);
    require(value != nullptr && value->is(type), key);
    return *value;
  };

  const std::uint64_t rank = field("rank", Json::Type::number).as_unsigned().value_or(UINT64_MAX);
  require(rank <= INT32_MAX, "rank");
  std::string dtype_name = field("dtype", Json::Type::string).text;
  for (char& c : dtype_name) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  const std::optional<DType> dtype = dtype_named(dtype_name);
  require(dtype.has_value(), "dtype");
  const std::optional<std::uint32_t> crc = parse_crc(field("crc32", Json::Type::string).text);
  require(crc.has_value(), "crc32");

  shape.clear();
  for (const Json& item : field("shape", Json::Type::array).items) {
    const std::optional<std::uint64_t> extent = item.as_unsigned();
    require(extent.has_value(), "shape");
    shape.push_back(*extent);
  }
  return {name->text, shape, static_cast<unsigned>(rank), *dtype, *crc};
}

void check_manifest_head(const Json& root, const std::string& path) {
  const Json* format = root.find("format");
  if (format == nullptr || lower(format->text) != manifest_format) {
    fail(Failure::usage, "{} is not an fst manifest. Give --check a file that --write-manifest wrote.",
         printable(path));
  }
  const Json* version_field = root.find("version");
  const std::uint64_t version = version_field != nullptr ? version_field->as_unsigned().value_or(0) : 0;
  if (version == 0) refuse_manifest(path, "it has no valid version");
  if (version > manifest_version) {
    fail(Failure::usage,
         "{} is a manifest of version {}, newer than the {} that this fst reads. Upgrade fst.",
         printable(path), version, manifest_version);
  }
  if (const Json* settings = root.find("settings"); settings != nullptr && !settings->is(Json::Type::object))
    refuse_manifest(path, "its settings are not an object");
  if (const Json* tensors = root.find("tensors"); tensors == nullptr || !tensors->is(Json::Type::array))
    refuse_manifest(path, "it has no list of tensors");
}

void keep_entry(ManifestEntry entry, Manifest& manifest) {
  std::vector<ManifestEntry>& entries = manifest.entries;
  Manifest::Storage& storage = *manifest.storage;
  if (entries.size() == entries.capacity()) {
    constexpr std::uint64_t bytes_a_name = 128;  // with its place in the set
    require_memory((entries.size() * sizeof(ManifestEntry)) + (storage.names.size() * bytes_a_name),
                   "The rest of the manifest " + printable(manifest.path), "Check one --rank at a time.");
  }
  entry.name = *storage.names.insert(std::string(entry.name)).first;
  entry.shape = *storage.shapes.insert({entry.shape.begin(), entry.shape.end()}).first;
  entries.push_back(entry);
}

using RankFilter = std::function<bool(unsigned rank)>;

/// Takes the entries one at a time, as `parse` finds them: all together as JSON they would need ten times
/// the memory of the file.
Manifest collect_manifest(const std::string& path, const RankFilter& keeps,
                          const std::function<Json(const JsonList&)>& parse) {
  Manifest manifest{.path = path};
  std::vector<ManifestEntry>& entries = manifest.entries;
  std::vector<std::uint64_t> shape;
  std::exception_ptr bad_entry;  // held back, since another format or version would explain it
  const auto take = [&](const Json& item) {
    if (bad_entry) return;
    try {
      const ManifestEntry entry =
          parse_manifest_entry(item, entries.size() + manifest.entries_passed_over, path, shape);
      if (keeps(entry.rank)) return keep_entry(entry, manifest);
      ++manifest.entries_passed_over;
    } catch (const Error& error) {
      if (error.failure() != Failure::usage) throw;
      bad_entry = std::current_exception();
    }
  };
  const Json root = parse({"tensors", take});
  check_manifest_head(root, path);
  if (bad_entry) std::rethrow_exception(bad_entry);
  if (const Json* fingerprint = root.find("fingerprint")) manifest.fingerprint = lower(fingerprint->text);
  manifest.of_release_0_1 = root.find("planner") == nullptr;
  if (const Json* settings = root.find("settings")) {
    for (const Json& setting : settings->items) manifest.settings.emplace_back(setting.key, setting.text);
  }

  std::ranges::sort(entries, {}, manifest_key<ManifestEntry>);
  if (const auto twice = std::ranges::adjacent_find(entries, {}, manifest_key<ManifestEntry>);
      twice != entries.end()) {
    refuse_manifest(path,
                    fmt::format("it lists tensor {} of rank {} twice", quote(twice->name), twice->rank));
  }
  return manifest;
}

Manifest read_manifest_file(const std::string& path, const RankFilter& keeps) {
  return collect_manifest(path, keeps,
                          [&](const JsonList& list) { return read_json_list(path, Failure::usage, list); });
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

void write_entries(const std::string& path, const Settings& settings, std::string_view fingerprint,
                   std::span<const ManifestEntry> entries) {
  JsonWriter json(2);
  json.begin_object().field("format", manifest_format).field("version", manifest_version);
  if (!fingerprint.empty()) json.field("fingerprint", fingerprint);
  if (!settings.empty()) json.field("planner", planner_number);
  json.key("settings").begin_object();
  for (const auto& [name, value] : settings) json.field(name, std::string_view(value));
  json.end().key("tensors").begin_array();
  bool finished = false;
  replace_file(path, [&] {
    constexpr std::size_t entries_a_piece = 8192;
    if (entries.empty()) return std::exchange(finished, true) ? std::string() : json.finish();
    const auto piece = entries.first(std::min(entries.size(), entries_a_piece));
    for (const ManifestEntry& entry : piece) {
      const std::string crc = fmt::format("{:08x}", entry.crc32);
      json.begin_object().field("rank", entry.rank).field("name", entry.name);
      json.field("dtype", name_of(entry.dtype)).field("shape", entry.shape);
      json.field("crc32", std::string_view(crc)).end();
    }
    entries = entries.subspan(piece.size());
    return json.take();
  });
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

Manifest parse_manifest(std::string_view text, const std::string& path) {
  return collect_manifest(
      path, [](unsigned) { return true; },
      [&](const JsonList& list) { return parse_json_list(text, path, Failure::usage, list); });
}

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
    write_entries(path, layout.settings, fingerprint, entries);
  } catch (...) {
    if (takes_turns) remove_if_empty(lock);
    throw;
  }
  return fmt::format("wrote a manifest of {} to {}{}", format_count(entries.size(), "tensor"),
                     printable(path), layout.has_all_ranks() ? "" : describe_absent_ranks(entries, layout));
}

}  // namespace fst
