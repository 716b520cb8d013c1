#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "checkpoint/catalog.hpp"
#include "fst/options.hpp"
#include "fst/tensor.hpp"
#include "pipeline/sink.hpp"
#include "plan/layout.hpp"

namespace fst {

/// Writes a layout's ranks into options.save. Nothing shows there before commit(), and destroying the saver
/// earlier removes what it wrote.
class Saver : public Sink {
 public:
  /// `tensors` matches Layout::outputs. Throws Error (integrity) if the bytes written differ from a tensor's
  /// checksum; else makes the files durable, puts them in place and gives a line for the report.
  virtual std::string commit(std::span<const Tensor> tensors) = 0;

  /// What the user should know about the saved folder.
  [[nodiscard]] virtual const Diagnostics& diagnostics() const = 0;
};

/// Refuses at once, before any data is read, if the folder can't or mustn't be written. The arguments must
/// outlive the result. A file holds at most `part_bytes` of data, or one larger tensor.
std::unique_ptr<Saver> make_saver(const Catalog& catalog, const Layout& layout, const Options& options,
                                  std::uint64_t part_bytes = 5'000'000'000);

}  // namespace fst
