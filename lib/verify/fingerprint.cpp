#include "verify/fingerprint.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "ops/crc.hpp"
#include "plan/selection.hpp"
#include "sys/numbers.hpp"
#include "sys/parallel.hpp"

namespace fst {
namespace {

/// A checkpoint up to this size is read whole. The tensors of a larger one share it equally.
constexpr std::uint64_t sampling_budget = 256 * MiB;
/// However many tensors there are, each is sampled at its start, its middle and its end.
constexpr std::uint64_t fewest_samples = 3;
/// Each sample may be a cold read of its own, which waits for the disk and not for a CPU.
constexpr std::uint64_t most_samples = 16;
constexpr unsigned sampling_threads = 16;

using Sources = std::vector<const SourceTensor*>;

std::uint32_t extend_by_text(std::uint32_t linear, std::string_view text) {
  return crc_extend(linear, std::as_bytes(std::span(text)));
}

std::uint32_t extend_by_range(std::uint32_t linear, const FileHandle& file, Range range) {
  std::vector<std::byte> buffer;
  for (; range.size() > 0; range.begin += buffer.size()) {
    buffer.resize(std::min(range.size(), 256 * KiB));
    file.read(range.begin, buffer);
    linear = crc_extend(linear, buffer);
  }
  return linear;
}

/// Reads at most `allowance` bytes, spread evenly from the tensor's first byte to its last.
std::uint32_t crc_of_samples(const FileHandle& file, const SourceTensor& tensor, std::uint64_t allowance) {
  if (tensor.bytes <= allowance)
    return extend_by_range(0, file, {tensor.offset, tensor.offset + tensor.bytes});
  const std::uint64_t samples = std::min(allowance / read_alignment, most_samples);
  const std::uint64_t bytes = allowance / samples;
  std::uint32_t linear = 0;
  for (std::uint64_t i = 0; i < samples; ++i) {
    const std::uint64_t begin = tensor.offset + ((tensor.bytes - bytes) * i / (samples - 1));
    linear = extend_by_range(linear, file, {begin, begin + bytes});
  }
  return linear;
}

std::uint64_t allowance_for_each(const Sources& tensors) {
  std::uint64_t total = 0;
  for (const SourceTensor* tensor : tensors) total += tensor->bytes;
  if (total <= sampling_budget) return total;
  return std::max(sampling_budget / tensors.size(), fewest_samples * read_alignment);
}

std::uint32_t extend_by_values(std::uint32_t linear, const Catalog& catalog, const Options& options) {
  const Selection selection(options);
  Sources chosen;
  for (const SourceTensor& tensor : catalog.tensors) {
    // A fused tensor may be chosen by a name that none of its parts has.
    if (options.layout == Naming::vllm || selection.chooses(tensor.name)) chosen.push_back(&tensor);
  }
  const std::uint64_t allowance = allowance_for_each(chosen);
  for (std::uint32_t file = 0; file < catalog.files.size(); ++file) {
    const auto tensors = std::ranges::equal_range(chosen, file, {}, &SourceTensor::file);
    std::vector<std::uint32_t> crcs;
    for (const SourceTensor* tensor : tensors) crcs.push_back(tensor->stored_crc.value_or(0));
    if (!tensors.empty() && !tensors[0]->stored_crc) {
      const std::unique_ptr<FileHandle> handle = catalog.open_data(file);
      parallel_for(crcs.size(), sampling_threads, [&](std::size_t i, const std::stop_token&) {
        crcs[i] = crc_of_samples(*handle, *tensors[static_cast<std::ptrdiff_t>(i)], allowance);
      });
    }
    auto crc = crcs.begin();
    for (const SourceTensor* tensor : tensors)
      linear = extend_by_text(linear, fmt::format("{} {}\n", tensor->name, *crc++));
  }
  return linear;
}

}  // namespace

std::uint32_t fingerprint_of(const Catalog& catalog, const Options& options) {
  const auto unordered = [](const std::vector<std::string>& patterns) {
    return std::set(patterns.begin(), patterns.end());
  };
  const std::uint32_t choice =
      extend_by_text(0, fmt::format("{} {}", unordered(options.include), unordered(options.exclude)));
  // Each process may have opened only its own rank.
  if (keeps_saved_ranks(catalog, options))
    return extend_by_text(choice, catalog.save_metadata ? catalog.save_metadata->set : "");
  return extend_by_values(choice, catalog, options);
}

std::optional<std::uint32_t> fingerprint_of_first_rank(const Catalog& catalog, const Options& options) {
  if (!keeps_saved_ranks(catalog, options)) return std::nullopt;
  try {
    const Options first{.allow_trailing_bytes = options.allow_trailing_bytes, .rank = 0};
    return extend_by_values(0, open_folder_again(catalog, first), first);
  } catch (const Error& error) {
    if (error.failure() == Failure::system) throw;
    return std::nullopt;
  }
}

}  // namespace fst
