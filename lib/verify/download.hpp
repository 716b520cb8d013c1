// Getting resident tensors back to the host.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backends/backend.hpp"
#include "fst/progress.hpp"
#include "plan/layout.hpp"

namespace fst {

/// A stretch of an output's unpadded bytes.
struct Block {
  std::uint32_t output = 0;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// A few megabytes each, of whole elements, and of whole rows where rows are padded.
void append_blocks(const Layout& layout, std::uint32_t output, std::vector<Block>& blocks);

constexpr unsigned most_visiting_threads = 16;

/// Calls visit(block, its bytes) on several threads. Tensors that aren't resident give no bytes.
void visit_blocks(const Layout& layout, std::span<const Tensor> tensors, std::span<const Block> blocks,
                  const std::vector<std::shared_ptr<Device>>& devices,
                  const std::function<void(const Block&, std::span<const std::byte>)>& visit,
                  std::string_view stage, const OnProgress& on_progress,
                  unsigned most_threads = most_visiting_threads);

}  // namespace fst
