// The library's front door: open a checkpoint, plan a load, load it, look tensors up.
// Everything here throws fst::Error. Separate loads may run on separate threads.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fst/error.hpp"
#include "fst/options.hpp"
#include "fst/report.hpp"
#include "fst/system.hpp"
#include "fst/tensor.hpp"

namespace fst {

namespace detail {
struct CheckpointState;
struct PlanState;
struct ModelState;
class ReadAhead;
}  // namespace detail

struct Progress {
  std::string_view stage;  ///< "loading", "recomputing", "hashing" or "saving"
  std::uint64_t done_bytes = 0;
  std::uint64_t total_bytes = 0;
};

/// Called every few milliseconds, on the thread that asked for the work. To cancel, throw: the work stops,
/// frees what it holds, and the exception comes out of the call.
using OnProgress = std::function<void(const Progress&)>;

/// The parsed headers of a checkpoint. Cheap to copy; holds no file open.
class Checkpoint {
 public:
  /// Each path is a file, an index, a model folder, or org/name in the local Hugging Face cache.
  explicit Checkpoint(const std::vector<std::string>& paths, const Options& options = {});

  [[nodiscard]] std::vector<std::string> files() const;

 private:
  friend class Plan;
  std::shared_ptr<const detail::CheckpointState> state_;
};

/// The tensors of a finished load. Cheap to copy.
class Model {
 public:
  [[nodiscard]] const Report& report() const;

  /// Ordered by rank.
  [[nodiscard]] std::span<const Tensor> tensors() const;

  /// Null if there is none. Without `rank`, looks in the lowest rank that was loaded.
  [[nodiscard]] const Tensor* find(std::string_view name, std::optional<unsigned> rank = std::nullopt) const;

  /// As find, but throws Error (usage) if there is none.
  [[nodiscard]] const Tensor& at(std::string_view name, std::optional<unsigned> rank = std::nullopt) const;

 private:
  friend class Plan;
  explicit Model(std::shared_ptr<detail::ModelState> state) : state_(std::move(state)) {}
  std::shared_ptr<detail::ModelState> state_;
};

/// Tensors one at a time, read ahead on other threads. A tensor that the caller keeps is never overwritten.
class TensorStream {
 public:
  /// The next verified tensor, or nothing after the last.
  std::optional<Tensor> next(const OnProgress& on_progress = {});

  /// Covers what was loaded so far.
  [[nodiscard]] Report report() const;

 private:
  friend class Plan;
  explicit TensorStream(std::shared_ptr<detail::ReadAhead> state) : state_(std::move(state)) {}
  std::shared_ptr<detail::ReadAhead> state_;
};

/// Which bytes go where. Making one reads no tensor data and allocates no device memory.
class Plan {
 public:
  explicit Plan(const Checkpoint& checkpoint, const Options& options = {});

  /// What a load would do.
  [[nodiscard]] Report report() const;
  [[nodiscard]] std::vector<Tensor> tensors() const;

  /// Loads, runs every check that the options ask for, and writes what they ask for.
  [[nodiscard]] Model load(const OnProgress& on_progress = {}) const;

  /// Loads in batches, so that those the caller has not moved past fill at most `budget_bytes`; a larger
  /// tensor comes alone. A kept tensor keeps its batch, at most a third of the budget, in memory.
  [[nodiscard]] TensorStream iterate(std::uint64_t budget_bytes) const;

 private:
  std::shared_ptr<const detail::PlanState> state_;
};

/// Opens, plans and loads in one call.
Model load(const std::vector<std::string>& paths, const Options& options = {},
           const OnProgress& on_progress = {});

}  // namespace fst
