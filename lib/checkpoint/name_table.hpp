#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

namespace fst {

/// Finds a vector's items by their `name`. It holds positions only, in one allocation, where a node-based map
/// would make one for every tensor.
template <class Item>
class NameTable {
 public:
  /// Starts empty.
  explicit NameTable(const std::vector<Item>& items)
      : items_(items), slots_(std::bit_ceil((2 * items.size()) + 1)) {}

  /// Makes this item the holder of its name, and gives the item that held it before.
  std::optional<std::size_t> put(std::size_t position) {
    const std::string_view name = items_[position].name;
    const std::uint32_t hash = hash_of(name);
    Slot& slot = slots_[probe(name, hash)];
    const std::optional<std::size_t> before = slot.holder();
    slot = {hash, static_cast<std::uint32_t>(position)};
    return before;
  }

  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const {
    return slots_[probe(name, hash_of(name))].holder();
  }

 private:
  struct Slot {
    std::uint32_t hash = 0;
    std::uint32_t position = UINT32_MAX;

    [[nodiscard]] std::optional<std::size_t> holder() const {
      return position == UINT32_MAX ? std::nullopt : std::optional<std::size_t>(position);
    }
  };

  static std::uint32_t hash_of(std::string_view name) {
    return static_cast<std::uint32_t>(std::hash<std::string_view>()(name));
  }

  [[nodiscard]] std::size_t probe(std::string_view name, std::uint32_t hash) const {
    for (std::size_t at = hash;; ++at) {
      at &= slots_.size() - 1;
      const Slot& slot = slots_[at];
      if (!slot.holder() || (slot.hash == hash && items_[slot.position].name == name)) return at;
    }
  }

  const std::vector<Item>& items_;
  std::vector<Slot> slots_;
};

}  // namespace fst
