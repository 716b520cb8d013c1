#include "verify/fingerprint.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "ops/crc.hpp"
#include "sys/numbers.hpp"

namespace fst {
namespace {

/// Each may be a cold read of its own.
constexpr std::uint64_t most_tensors_sampled = 1024;

std::uint32_t extend_by_text(std::uint32_t linear, std::string_view text) {
  return crc_extend(linear, std::as_bytes(std::span(text)));
}

std::uint32_t extend_by_samples(std::uint32_t linear, const Catalog& catalog) {
  const std::size_t step = divide_up(catalog.tensors.size(), most_tensors_sampled);
  std::unique_ptr<FileHandle> file;
  for (std::size_t i = 0; i < catalog.tensors.size(); i += step) {
    const SourceTensor& tensor = catalog.tensors[i];
    if (i == 0 || catalog.tensors[i - step].file != tensor.file)
      file = catalog.source->reopen(catalog.files[tensor.file]);
    std::array<std::byte, 256> buffer{};
    const auto sample = std::span(buffer).first(std::min<std::uint64_t>(buffer.size(), tensor.bytes));
    file->read(tensor.offset + ((tensor.bytes - sample.size()) / 2), sample);
    linear = crc_extend(extend_by_text(linear, tensor.name), sample);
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
  // Of saved ranks, each process has opened only its own.
  if (catalog.saved_tp != 0)
    return extend_by_text(choice, catalog.save_metadata ? catalog.save_metadata->set : "");
  return extend_by_samples(choice, catalog);
}

}  // namespace fst
