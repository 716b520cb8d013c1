#include "verify/sha256.hpp"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>

#include "checkpoint/hub.hpp"
#include "checkpoint/listing.hpp"
#include "sys/fail.hpp"
#include "sys/machine.hpp"
#include "sys/numbers.hpp"
#include "sys/parallel.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

struct FileToHash {
  const SourceFile* file = nullptr;
  std::string recorded;
  std::string computed;
};

void require_openssl(bool succeeded) {
  if (!succeeded)
    fail(Failure::system, "OpenSSL cannot compute SHA-256. Check its installation and configuration.");
}

/// Meaningless if a stop was requested.
std::string sha256_of(const Source& storage, const SourceFile& source, std::atomic<std::uint64_t>& done_bytes,
                      const std::stop_token& stop) {
  const std::unique_ptr<FileHandle> file = storage.reopen(source);
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  require_openssl(context && EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr) == 1);
  const std::uint64_t size = source.identity.size;
  std::vector<std::byte> buffer(std::min(size, MiB));
  for (std::uint64_t offset = 0; offset < size && !stop.stop_requested(); offset += buffer.size()) {
    const auto piece = std::span(buffer).first(std::min<std::uint64_t>(buffer.size(), size - offset));
    file->read(offset, piece);
    require_openssl(EVP_DigestUpdate(context.get(), piece.data(), piece.size()) == 1);
    done_bytes += piece.size();
  }
  static_cast<void>(storage.reopen(source));  // in case it changed meanwhile
  std::array<unsigned char, 32> digest{};
  require_openssl(EVP_DigestFinal_ex(context.get(), digest.data(), nullptr) == 1);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace

bool all_have_sha256(const Catalog& catalog) {
  return std::ranges::all_of(catalog.files,
                             [](const SourceFile& file) { return recorded_sha256(file.path).has_value(); });
}

void check_sha256(const Catalog& catalog, Diagnostics& diagnostics, const OnProgress& on_progress) {
  std::vector<FileToHash> jobs;
  std::vector<std::string> unrecorded;
  std::uint64_t total_bytes = 0;
  for (const SourceFile& file : catalog.files) {
    if (std::optional<std::string> recorded = recorded_sha256(file.path)) {
      jobs.push_back({.file = &file, .recorded = std::move(*recorded)});
      total_bytes += file.identity.size;
    } else {
      unrecorded.push_back(printable(file.path));
    }
  }

  std::atomic<std::uint64_t> done_bytes = 0;
  parallel_for(
      jobs.size(), within_descriptors(std::min(usable_cpus(), 64U), 2),
      [&](std::size_t i, const std::stop_token& stop) {
        jobs[i].computed = sha256_of(*catalog.source, *jobs[i].file, done_bytes, stop);
      },
      [&] {
        if (on_progress) on_progress({"hashing", done_bytes, total_bytes});
      });

  std::vector<std::string> mismatches;
  for (const auto& [file, recorded, computed] : jobs) {
    if (computed == recorded) continue;
    mismatches.push_back(fmt::format("{} has {}, recorded as {}", printable(file->path), computed, recorded));
  }
  if (!mismatches.empty()) {
    fail(Failure::integrity,
         "the SHA-256 of {} differs from the hub's:{}\nFetch again with `hf download --force-download`.",
         format_count(mismatches.size(), "file"), list_lines(mismatches));
  }
  if (!unrecorded.empty()) {
    fail(Failure::unavailable,
         "no SHA-256 is recorded for {} of {}, which --sha256 therefore cannot check:{}\nDownload the model "
         "with "
         "`hf download`, which records the hashes, or use --check with a manifest instead.",
         unrecorded.size(), format_count(catalog.files.size(), "file"), list_lines(unrecorded));
  }
  diagnostics.check("sha256",
                    fmt::format("SHA-256 of {} equal to the hub's", format_count(jobs.size(), "file")));
}

}  // namespace fst
