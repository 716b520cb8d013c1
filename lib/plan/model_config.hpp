// What planning needs from config.json or params.json. Values are checked when they are asked for, so an odd
// one stops only the loads that depend on it.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "sys/json.hpp"

namespace fst::plan {

class ModelConfig {
 public:
  /// The JSON, which may be null, must outlive this object.
  explicit ModelConfig(const Json& config);

  [[nodiscard]] const Json& json() const { return config_; }
  [[nodiscard]] std::string type() const;  ///< in lower case; empty if the config doesn't say
  [[nodiscard]] std::optional<std::uint64_t> heads() const;
  [[nodiscard]] std::optional<std::uint64_t> kv_heads() const;
  /// The size of a query, key and value head, if the config gives one for them all.
  [[nodiscard]] std::optional<std::uint64_t> head_size() const;
  [[nodiscard]] std::optional<std::uint64_t> intermediate_size() const;
  [[nodiscard]] std::optional<std::uint64_t> experts() const;
  [[nodiscard]] std::optional<std::uint64_t> vocabulary() const;
  [[nodiscard]] bool ties_embeddings() const;
  /// The number of the first layer that only predicts further tokens, if there are any.
  [[nodiscard]] std::optional<std::uint64_t> first_draft_layer() const;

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

  const Json& config_;
  const Json* quantization_;
};

}  // namespace fst::plan
