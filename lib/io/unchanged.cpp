#include "io/unchanged.hpp"

#include <filesystem>
#include <string>

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

bool has_same_numbers(const FileIdentity& one, const FileIdentity& other) {
  return one.device == other.device && one.inode == other.inode;
}

bool has_same_size_and_mtime(const FileIdentity& one, const FileIdentity& other) {
  return one.size == other.size && one.modified_ns == other.modified_ns;
}

bool differs_beyond_status(const FileIdentity& one, const FileIdentity& other) {
  return !has_same_numbers(one, other) || !has_same_size_and_mtime(one, other);
}

bool is_settled(const SourceFile& source) {
  return !source.witness || source.witness->changed_ns != FileWitness::unsettled;
}

std::int64_t expected_ctime(const SourceFile& source) {
  return source.witness && is_settled(source) ? source.witness->changed_ns.load()
                                              : source.identity.changed_ns;
}

bool has_same_start(const File& file, const FileWitness& witness) {
  std::string start(witness.start_bytes, '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  return FileWitness::hash_of(start) == witness.start_hash;
}

/// Whether something other than a write explains a new ctime. A rename also marks the folder, at the same
/// moment or microseconds earlier.
bool has_harmless_cause(const SourceFile& source, const FileIdentity& now) {
  if (now.attributes != source.identity.attributes) return true;
  constexpr std::int64_t rename_ns = 100'000;
  std::error_code ignored;
  const auto folder = identity_at(std::filesystem::canonical(source.path, ignored).parent_path());
  return folder && folder->modified_ns + rename_ns >= now.changed_ns;
}

bool is_unchanged(const SourceFile& source, const File& file, const FileIdentity& now) {
  if (!has_same_size_and_mtime(now, source.identity)) return false;
  const bool has_same_ctime = now.changed_ns == expected_ctime(source);
  if (!has_same_numbers(now, source.identity)) {
    return has_same_ctime && source.witness && mount_of(file).renumbers_files() &&
           has_same_start(file, *source.witness);
  }
  return has_same_ctime ||
         (!is_settled(source) && has_harmless_cause(source, now) && has_same_start(file, *source.witness));
}

/// A file that is gone or has changed keeps its old time, and is refused if a load comes to need it.
std::int64_t time_to_settle_on(const SourceFile& source) {
  const std::optional<FileIdentity> seen = identity_at(source.path);
  if (!seen || seen->changed_ns == source.identity.changed_ns ||
      differs_beyond_status(*seen, source.identity))
    return source.identity.changed_ns;
  const File file = File::open(source.path, Failure::system);
  const FileIdentity now = file.identity();
  return is_unchanged(source, file, now) ? now.changed_ns : source.identity.changed_ns;
}

}  // namespace

File reopen(const SourceFile& source) {
  File file = File::open(source.path, Failure::system);
  const FileIdentity now = file.identity();
  if (now.size < source.identity.size) fail_read(source.path, now.size, 0);
  if (is_unchanged(source, file, now)) return file;
  fail(Failure::system,
       "{} changed after its header was read{}. Let whatever writes it finish, then try again.",
       printable(source.path),
       differs_beyond_status(now, source.identity)
           ? ""
           : ": it was rewritten with its modification time kept, or its name, links, owner or "
             "permissions were set, which looks the same");
}

bool looks_untouched(const SourceFile& source) {
  const std::optional<FileIdentity> now = identity_at(source.path);
  return now && !differs_beyond_status(*now, source.identity) && now->changed_ns == expected_ctime(source);
}

bool is_same_file(const FileIdentity& one, const FileIdentity& other, const Mount& mount) {
  return has_same_numbers(one, other) || (mount.renumbers_files() && has_same_size_and_mtime(one, other) &&
                                          one.changed_ns == other.changed_ns);
}

void settle(std::span<const SourceFile> files) {
  for (const SourceFile& source : files) {
    std::int64_t unsettled = FileWitness::unsettled;
    if (source.witness && source.witness->changed_ns == unsettled)
      source.witness->changed_ns.compare_exchange_strong(unsettled, time_to_settle_on(source));
  }
}

}  // namespace fst
