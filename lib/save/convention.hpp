// How the programs that open a checkpoint find its weights, and whether they may be given this save's.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "checkpoint/catalog.hpp"
#include "fst/options.hpp"
#include "plan/layout.hpp"

namespace fst {

constexpr std::string_view model_index = "model.safetensors.index.json";
constexpr std::string_view diffusers_index = "diffusion_pytorch_model.safetensors.index.json";
/// The true index of a save that lacks tensors. No program reads it until the user renames it.
constexpr std::string_view partial_index = "model.safetensors.index.partial.json";

struct Convention {
  enum class Source : std::uint8_t { model, adapter, mistral, pipeline };
  /// Anything but `whole` is kept from other programs.
  enum class Contents : std::uint8_t { whole, partial, ranks, unreadable };

  Source source = Source::model;
  Contents contents = Contents::whole;
  std::string_view entry = model_index;  ///< the index or the one file that those programs look for
  std::string reason;                    ///< why the contents are partial or unreadable
  bool packed = false;                   ///< then no contents are for other programs

  [[nodiscard]] bool needs_one_file() const { return entry.ends_with(".safetensors"); }
  [[nodiscard]] bool is_one_file() const { return contents == Contents::whole && needs_one_file(); }
  [[nodiscard]] bool has_second_name() const { return is_one_file() && !packed; }
};

Convention convention_of(const Catalog& catalog, const Layout& layout, const Options& options);

/// Warns if a save that isn't split into ranks won't open where its source did.
void warn_unless_it_opens(const Convention& convention, Diagnostics& diagnostics);

/// Whether the checkpoint was given as safetensors files, and not as a folder or an index.
bool was_named_by_files(const Catalog& catalog);

}  // namespace fst
