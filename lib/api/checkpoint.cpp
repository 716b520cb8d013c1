#include <fmt/format.h>

#include <algorithm>

#include "api/state.hpp"
#include "remote/url.hpp"
#include "sys/cancel.hpp"
#include "sys/stopwatch.hpp"

namespace fst {

Checkpoint::Checkpoint(const std::vector<std::string>& paths, const Options& options)
    : Checkpoint(paths, options, {}) {}

Checkpoint::Checkpoint(const std::vector<std::string>& paths, const Options& options,
                       const OnProgress& on_progress) {
  const Stopwatch clock;
  const CancelScope scope([&, is_remote = std::ranges::any_of(paths, is_url)] {
    if (on_progress && is_remote) on_progress({"opening"});
  });
  auto catalog = std::make_shared<const Catalog>(open_catalog(paths, options));
  state_ = std::make_shared<detail::CheckpointState>(std::move(catalog), clock.seconds());
}

std::vector<std::string> Checkpoint::files() const {
  std::vector<std::string> paths;
  paths.reserve(state_->catalog->files.size());
  for (const SourceFile& file : state_->catalog->files) paths.push_back(file.path);
  return paths;
}

std::vector<std::string> Checkpoint::versions() const {
  std::vector<std::string> versions;
  versions.reserve(state_->catalog->files.size());
  for (const SourceFile& file : state_->catalog->files) {
    const FileIdentity& identity = file.identity;
    versions.push_back(fmt::format("{:x}-{:x}-{:x}", identity.inode, identity.size, identity.modified_ns));
  }
  return versions;
}

std::vector<StoredTensor> Checkpoint::tensors() const {
  const Catalog& catalog = *state_->catalog;
  std::vector<StoredTensor> tensors;
  tensors.reserve(catalog.tensors.size());
  for (const SourceTensor& tensor : catalog.tensors) {
    tensors.push_back({tensor.name, tensor.dtype, tensor.shape, tensor.rank, catalog.files[tensor.file].path,
                       tensor.offset, tensor.bytes, catalog.packed.contains(tensor.file)});
  }
  return tensors;
}

std::optional<std::vector<std::pair<std::string, std::string>>> Checkpoint::metadata() const {
  const Catalog& catalog = *state_->catalog;
  if (std::ranges::none_of(catalog.metadata, [](const auto& entries) { return entries.has_value(); }))
    return std::nullopt;
  std::vector<std::pair<std::string, std::string>> merged;
  for (const MetadataEntry* entry : merged_metadata(catalog)) merged.emplace_back(entry->name, entry->value);
  return merged;
}

Report Checkpoint::read_into(std::span<const Copy> copies, const Options& options, GpuStream stream,
                             const OnProgress& on_progress) const {
  Transfer transfer(*this, options);
  transfer.add(copies, stream);
  transfer.wait(on_progress);
  return transfer.report();
}

}  // namespace fst
