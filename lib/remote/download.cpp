#include "remote/download.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "remote/blocks.hpp"
#include "remote/byte_lock.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/parallel.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

namespace fs = std::filesystem;

constexpr unsigned download_threads = 16;

std::vector<KeptVersion> read_records(const fs::path& folder) {
  std::vector<KeptVersion> records;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(records_in(folder), missing)) {
    if (auto kept = KeptVersion::read(entry.path())) records.push_back(std::move(*kept));
  }
  return records;
}

bool is_there(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

template <class Work>
auto with_file_errors(const fs::path& folder, const Work& work) {
  try {
    return work();
  } catch (const fs::filesystem_error& error) {
    fail(Failure::system, "cannot keep the download in {}: {}. Check the folder, or give --download another.",
         printable(folder.native()), error.code().message());
  }
}

}  // namespace

Download::Download(const std::string& folder, double timeout_seconds)
    : folder_(fs::absolute(folder)), timeout_seconds_(timeout_seconds) {}

std::optional<std::string> Download::copy_of(const RemoteFile& file) const {
  const std::optional<KeptVersion> kept = KeptVersion::read(record_of(folder_, file.lasting_name()));
  if (!kept || !kept->is_of(file) || !kept->is_complete_in(folder_)) return std::nullopt;
  return folder_ / kept->name;
}

KeptFile* Download::kept(const RemoteFile& file) {
  const auto found = files_.find(&file);
  return found == files_.end() ? nullptr : &found->second;
}

void Download::start(const std::string& model, std::span<const Wanted> wanted, const FindAgain& find_again,
                     Diagnostics& diagnostics) {
  std::set<std::string> names;
  std::vector<KeptFile*> small_files;
  for (const auto& [file, name, holds_weights] : wanted) {
    if (file->version().empty() && file->size() > 0) {
      fail(Failure::unavailable,
           "{} has neither an ETag nor a date, so nothing would tell whether a copy is current. Drop "
           "--download.",
           printable(file->path()));
    }
    if (!is_name_to_keep(name)) {
      fail(Failure::usage, "{} would be kept as {}, which is hidden or outside the folder. Drop --download.",
           printable(file->path()), quote(name));
    }
    if (!names.insert(name).second)
      fail(Failure::usage, "two of the files are named {}, so one folder can't keep them. Drop --download.",
           quote(name));
    KeptFile& kept = files_.try_emplace(file, *file, folder_, name, timeout_seconds_ / 4).first->second;
    if (!holds_weights) small_files.push_back(&kept);
  }
  const auto on_server = [&](const KeptVersion& kept) -> std::optional<const RemoteFile*> {
    const auto same = std::ranges::find(wanted, kept.name, &Wanted::name);
    if (same != wanted.end()) return same->file;
    return kept.url == model + '/' + kept.name ? find_again(kept.name) : std::nullopt;
  };
  const auto is_outdated = [&](const KeptVersion& kept) {
    const std::optional<const RemoteFile*> now = on_server(kept);
    return now && (*now == nullptr || !kept.is_of(**now));
  };
  // A finished folder may be read-only.
  if (std::ranges::all_of(files_, [](const auto& entry) { return entry.second.is_complete(); }) &&
      std::ranges::none_of(read_records(folder_), is_outdated))
    return;

  with_file_errors(folder_, [&] {
    fs::create_directories(records_in(folder_));
    const File lock = File::open_for_writing(records_in(folder_) / "lock");
    if (!lock_bytes(lock, all_bytes, timeout_seconds_))
      fail(Failure::system, "another process keeps {} locked. End it, and try again.",
           printable(folder_.native()));
    const std::vector<KeptVersion> records = read_records(folder_);
    refuse_strangers(model, wanted, records);
    // A refusal may be for a file that is gone, or for one with a signature of its own. So such a file stays
    // only while no other has changed.
    const bool has_new_version = std::ranges::any_of(records, is_outdated);
    for (const KeptVersion& kept : records) {
      if (const auto now = on_server(kept); now || has_new_version)
        clear_if_outdated(kept, now.value_or(nullptr), diagnostics);
    }
    for (const auto& [remote, kept] : files_) kept.start();
  });
  with_file_errors(folder_, [&] { complete(small_files, {}); });
}

void Download::refuse_strangers(const std::string& model, std::span<const Wanted> wanted,
                                std::span<const KeptVersion> records) const {
  std::set<std::string> urls;
  for (const Wanted& each : wanted) urls.insert(each.file->lasting_name());
  std::set<std::string> recorded;
  for (const KeptVersion& kept : records) {
    recorded.insert(kept.name);
    if (kept.url == model + '/' + kept.name || urls.contains(kept.url)) continue;
    fail(Failure::usage,
         "{} holds the download of another model, with {}. Give --download a folder for each model.",
         printable(folder_.native()), printable(kept.url));
  }
  for (const Wanted& each : wanted) {
    if (recorded.contains(each.name) || !is_there(folder_ / each.name)) continue;
    fail(Failure::usage,
         "--download would replace {}, which it did not write. Give it another folder, or load this one by "
         "its "
         "own path.",
         printable((folder_ / each.name).native()));
  }
}

void Download::clear_if_outdated(const KeptVersion& seen, const RemoteFile* now,
                                 Diagnostics& diagnostics) const {
  const fs::path path = folder_ / seen.name;
  const fs::path record = record_of(folder_, seen.url);
  // A process that is finishing the old version would go on to give the new one's first blocks the name.
  const bool is_replaced = now == nullptr || !seen.is_of(*now);
  const File lock = is_replaced ? wait_for_finisher(record, path, timeout_seconds_) : File();
  // Another rank may finish the file at any moment, and writes its record before it gives the file its name.
  const bool has_name = is_there(path);
  const KeptVersion kept = KeptVersion::read(record).value_or(seen);
  if (has_name && !kept.is_complete_in(folder_)) {
    fs::path aside = path;
    do {
      aside += ".changed";
    } while (is_there(aside));
    fs::rename(path, aside);
    diagnostics.warn(
        "download-changed",
        fmt::format("{} was changed after its download, so it is fetched again. What was there is now {}.",
                    printable(path.native()), printable(aside.filename().native())));
  } else if (now != nullptr && kept.is_of(*now)) {
    // The marks of a file that was finished and then removed stand for nothing.
    if (has_name || kept.modified.empty() || is_there(unfinished_name(path)) || is_there(path)) return;
  } else if (has_name) {
    diagnostics.note("download-outdated",
                     fmt::format("{} was removed, since the server has {}.", printable(path.native()),
                                 now != nullptr ? "another version" : "it no longer"));
  }
  fs::remove(path);
  fs::remove(unfinished_name(path));
  fs::remove(record);
}

void Download::require_room() const {
  std::uint64_t needed = 0;
  std::error_code unknown;
  const std::uint64_t free =
      fs::space(folder_, unknown).available;  // first, since other ranks may be writing
  for (const auto& [remote, kept] : files_) {
    struct stat begun{};
    ::stat(unfinished_name(kept.path()).c_str(), &begun);
    if (!kept.is_complete())
      needed += remote->size() - std::min<std::uint64_t>(remote->size(), begun.st_blocks * 512);
  }
  if (needed <= free) return;
  fail(Failure::system,
       "the download needs {} more in {}, which has {} free. Free some space, or choose another place.",
       format_bytes(needed), printable(folder_.native()), format_bytes(free));
}

/// It goes round again for blocks that prove damaged, or that another process was holding.
void Download::complete(std::span<KeptFile* const> files, const OnProgress& on_progress) const {
  const unsigned threads = within_descriptors(download_threads, 8);
  for (unsigned round = 0;; ++round) {
    std::vector<std::pair<KeptFile*, std::uint64_t>> lacking;
    for (KeptFile* file : files) {
      for (const std::uint64_t block : file->lacking_blocks()) lacking.emplace_back(file, block);
    }
    std::atomic<std::uint64_t> blocks_done = 0;
    const auto report = [&] {
      if (on_progress)
        on_progress({"downloading", blocks_done * remote_block_bytes, lacking.size() * remote_block_bytes});
    };
    const auto keep = [&](std::size_t i, const std::stop_token&) {
      lacking[i].first->keep_block(lacking[i].second);
      ++blocks_done;
    };
    parallel_for(lacking.size(), threads, keep, report);
    std::atomic<const KeptFile*> unfinished = nullptr;
    const auto finish = [&](std::size_t i, const std::stop_token&) {
      if (!files[i]->finish_if_whole()) unfinished = files[i];
    };
    parallel_for(files.size(), threads, finish, report);
    if (unfinished == nullptr) return;
    if (round == 3) {
      fail(Failure::system,
           "cannot finish {}, since another process keeps it locked. End that, or raise --timeout if the "
           "disk is slow.",
           printable(unfinished.load()->path().native()));
    }
  }
}

std::string Download::finish(const OnProgress& on_progress) {
  std::vector<KeptFile*> files;
  std::uint64_t bytes = 0;
  for (auto& [remote, kept] : files_) {
    files.push_back(&kept);
    bytes += remote->size();
  }
  with_file_errors(folder_, [&] { complete(files, on_progress); });
  return fmt::format("{} of {} kept in {}", format_count(files.size(), "file"), format_bytes(bytes),
                     printable(folder_.native()));
}

void Download::discard(const std::string& path) const {
  for (const auto& [remote, kept] : files_) {
    std::error_code read_only;
    // The record stays, or the other files would pass for a finished download.
    if (remote->path() == path && kept.is_complete()) fs::remove(kept.path(), read_only);
  }
}

bool holds_download_of(const std::string& folder, const std::string& model) {
  const std::vector<KeptVersion> records = read_records(folder);
  return !records.empty() && std::ranges::all_of(records, [&](const KeptVersion& kept) {
    return kept.url == model + '/' + kept.name && kept.is_complete_in(folder);
  });
}

}  // namespace fst
