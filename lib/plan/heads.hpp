// How many heads each layer has. The config says so, and the layer's shape must bear it out.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "plan/passes.hpp"

namespace fst::plan {

/// Every member throws Error (usage), naming the tensor, for what it can't confirm.
class HeadCounter {
 public:
  explicit HeadCounter(const LayoutState& state) : state_(state) {}

  /// The segments of the tensor's rule, with the counts of its layer.
  std::vector<CountedSegment> count(const ConvertedTensor& tensor);

  /// For a rule that replicates a tensor only if it has a certain size, such as a norm of one head.
  void confirm_size(const ConvertedTensor& tensor);

  /// Refuses the counts and sizes that the config doesn't give, and that no other layer bore out.
  void finish() const;

 private:
  /// A head's size that the config doesn't give, as the first layer of a module shows it.
  struct Witness {
    const ConvertedTensor* tensor = nullptr;
    std::uint64_t size = 0;
    bool assumed = false;  ///< it rests on as many key-value heads as there are heads
    /// If the size is not the default one: the number of heads, until a layer with another number agrees.
    std::uint64_t lone_count = 0;
  };

  [[nodiscard]] Sizes sizes_for(const ConvertedTensor& tensor) const;
  [[nodiscard]] bool has_unstated_size(const ConvertedTensor& tensor) const;
  void confirm_multiple(const ConvertedTensor& tensor, const std::vector<CountedSegment>& segments) const;
  void agree(const ConvertedTensor& tensor, const Formula& size, Witness seen);
  void check_config_describes(const ConvertedTensor& tensor);

  const LayoutState& state_;
  std::map<std::pair<std::string_view, std::string_view>, Witness> witnesses_;  ///< by module and formula
  const ConvertedTensor* first_ = nullptr;  ///< that a built-in rule splits by heads
};

}  // namespace fst::plan
