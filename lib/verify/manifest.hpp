// Records of what a load gave, to compare later loads with.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "fst/options.hpp"
#include "fst/tensor.hpp"
#include "plan/layout.hpp"

namespace fst {

struct ManifestEntry {
  std::string_view name;  ///< these two point into Manifest::storage, or at a loaded tensor's
  std::span<const std::uint64_t> shape;
  unsigned rank = 0;
  DType dtype = DType::u8;
  std::uint32_t crc32 = 0;
};

struct Manifest {
  /// Each name and shape is kept once, however many ranks have it.
  struct Storage {
    std::unordered_set<std::string> names;
    std::set<std::vector<std::uint64_t>> shapes;
  };

  std::string path;
  Settings settings;
  std::string fingerprint;      ///< of the load, if its ranks were written one by one
  bool of_release_0_1 = false;  ///< or of a load that changes no bytes, which every release makes alike
  std::vector<ManifestEntry> entries;
  std::uint64_t entries_passed_over = 0;  ///< that were checked for their form, and not kept
  std::shared_ptr<Storage> storage = std::make_shared<Storage>();
};

/// Throws Error (usage), naming `path`. The entries come out sorted by rank and name.
Manifest parse_manifest(std::string_view text, const std::string& path);

/// Reads options.check, but for the ranks of other processes, before any data is read. Throws Error (usage)
/// if it is no manifest, or if it was written with other settings than the layout's, unless the catalog is of
/// saved ranks.
Manifest read_manifest(const Options& options, const Catalog& catalog, const Layout& layout);

bool is_manifest_of_release_0_1(const std::string& path);

/// Throws Error (integrity) listing changed, missing and extra tensors; else gives a line for the report.
/// The manifest comes from read_manifest. Entries that include and exclude leave out are not missed.
std::string check_manifest(const Manifest& manifest, std::span<const Tensor> tensors, const Layout& layout,
                           const Options& options);

/// Throws Error if options.write_manifest is no place for a manifest. Call it before any data is read.
void check_manifest_target(const Options& options);

/// Writes options.write_manifest, and gives a line for the report. What it holds of ranks that weren't
/// loaded stays, if other processes wrote that with the same settings and fingerprint.
std::string write_manifest(std::span<const Tensor> tensors, const Catalog& catalog, const Layout& layout,
                           const Options& options);

}  // namespace fst
