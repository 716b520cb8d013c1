// From Python's copies to the library's.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "fst/fst.hpp"

namespace fst::python {

/// fstload.StoredTensor.
struct HeldStoredTensor : StoredTensor {
  Checkpoint checkpoint;  ///< which the views point into
};

/// The tensors of one rank of a checkpoint, by name.
class Directory {
 public:
  /// `rank` chooses among saved ranks. Throws Error (usage) if there are several and it chooses none.
  Directory(Checkpoint checkpoint, std::optional<unsigned> rank);
  Directory(const Directory&) = delete;
  Directory& operator=(const Directory&) = delete;

  /// Throws Error (usage) if there is none.
  [[nodiscard]] const StoredTensor& at(std::string_view name) const;

  /// {name: StoredTensor}, in the order of the files.
  [[nodiscard]] nanobind::dict to_python() const;

 private:
  Checkpoint checkpoint_;
  std::vector<StoredTensor> tensors_;
  std::unordered_map<std::string_view, const StoredTensor*> by_name_;
};

/// Copies whose destinations lie on one device, and have the shapes of their views.
struct Batch {
  /// `python_copies` yields fstload.Copy's fields as sequences. `stream_of` is as for destination_of.
  Batch(const Directory& directory, nanobind::handle python_copies, nanobind::handle stream_of);

  std::vector<Copy> copies;        ///< their names point into the directory
  nanobind::list owners;           ///< of the destinations' memory
  std::optional<DeviceId> device;  ///< nothing if there are no copies
};

}  // namespace fst::python
