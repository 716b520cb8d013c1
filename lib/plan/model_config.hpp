// What planning needs from config.json or params.json. Values are checked when they are asked for, so an odd
// one stops only the loads that depend on it.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "sys/json.hpp"

namespace fst::plan {

class ModelConfig {
 public:
  /// Where the language model's settings are looked for. --guess knows only text_config.
  enum class Search : std::uint8_t { everywhere, text_config };

  /// The JSON, which may be null, must outlive this object.
  explicit ModelConfig(const Json& config, Search search = Search::everywhere);

  [[nodiscard]] const Json& json() const { return *sections_.back(); }
  [[nodiscard]] std::string type() const;  ///< in lower case; empty if the config doesn't say
  /// The architectures and types that the config names, the language model's before those around it.
  [[nodiscard]] std::vector<std::string> family_names() const;

  /// A setting as it holds for a numbered layer: a list has an entry for each, and per_layer_config comes
  /// first. A dot in the key leads into an object.
  [[nodiscard]] std::optional<std::uint64_t> count(std::string_view key,
                                                   std::optional<std::uint64_t> layer) const;
  [[nodiscard]] std::string word(std::string_view key, std::optional<std::uint64_t> layer) const;
  [[nodiscard]] bool lists(std::string_view key, std::uint64_t number) const;
  /// The keys of the language model, in lower case, that have this word in them and give another number.
  [[nodiscard]] std::vector<std::string> rival_keys(std::string_view word,
                                                    std::optional<std::uint64_t> usual) const;

  /// The size of a query, key and value head, if the config gives one for them all.
  [[nodiscard]] std::optional<std::uint64_t> head_size() const;
  [[nodiscard]] std::optional<std::uint64_t> experts() const;
  [[nodiscard]] std::optional<std::uint64_t> vocabulary() const;
  [[nodiscard]] bool ties_embeddings() const;
  /// The number of the first layer that only predicts further tokens, if there are any.
  [[nodiscard]] std::optional<std::uint64_t> first_draft_layer() const;

  [[nodiscard]] std::string quantization_method() const;  ///< in lower case; empty if there is none
  /// The name of the method, or of its variant, if the rules don't know how it lays out a weight.
  [[nodiscard]] std::string unknown_quantization() const;
  /// Rows and columns of the weights' blocks, if they have a scale a block.
  [[nodiscard]] std::optional<std::array<std::uint64_t, 2>> block() const;
  /// Whether GPTQ's groups may be scattered over the inputs: true unless the config rules it out.
  [[nodiscard]] bool may_reorder_groups() const;
  /// Whether the config promises that every weight's zero point is zero.
  [[nodiscard]] bool symmetric() const;
  /// Whether qweight tensors are in one of AWQ's layouts for a particular kernel.
  [[nodiscard]] bool has_kernel_layout() const;

 private:
  [[nodiscard]] const Json* find(std::initializer_list<std::string_view> keys) const;
  [[nodiscard]] const Json* quantization(std::string_view key) const;
  [[nodiscard]] const Json* at(std::string_view key) const;
  [[nodiscard]] const Json* of_layer(std::string_view key, std::optional<std::uint64_t> layer) const;

  std::vector<const Json*> sections_;  ///< the language model's first, the whole config last
  const Json* quantization_;
  std::map<std::uint64_t, const Json*> own_settings_;  ///< by layer, from per_layer_config
  // Every layer asks the same questions, and a config may be long.
  mutable std::map<std::string, const Json*, std::less<>> found_;
  mutable std::map<const Json*, std::set<std::uint64_t>> listed_;
};

}  // namespace fst::plan
