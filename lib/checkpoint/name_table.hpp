#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

namespace fst {

/// Finds items by name. It holds positions only, in one allocation, which a node-based map would need for
/// every tensor. `name_at(position)` gives an item's name.
template <class NameAt>
class NameTable {
 public:
  NameTable(std::size_t most_items, NameAt name_at)
      : name_at_(name_at), slots_(std::bit_ceil((2 * most_items) + 1)) {}

  /// Makes this item the holder of its name, and gives the item that held it before.
  std::optional<std::size_t> put(std::size_t position) {
    const std::string_view name = name_at_(position);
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
      if (!slot.holder() || (slot.hash == hash && name_at_(slot.position) == name)) return at;
    }
  }

  NameAt name_at_;
  std::vector<Slot> slots_;
};

/// An empty table for a vector whose items have a `name`.
template <class Item>
auto name_table_for(const std::vector<Item>& items) {
  return NameTable(items.size(), [&items](std::size_t at) { return std::string_view(items[at].name); });
}

}  // namespace fst
