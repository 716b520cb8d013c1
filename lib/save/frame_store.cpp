#include "save/frame_store.hpp"

#include <algorithm>
#include <utility>

#include "sys/assert.hpp"

namespace fst {

FrameStore::FrameStore(std::uint64_t memory_bytes, std::filesystem::path folder)
    : folder_(std::move(folder)), memory_(memory_bytes / frame_bytes) {}

FrameStore::Cell FrameStore::take() {
  const std::lock_guard guard(mutex_);
  for (std::vector<Cell>* free : {&free_in_memory_, &free_in_spool_}) {
    if (free->empty()) continue;
    const Cell cell = free->back();
    free->pop_back();
    return cell;
  }
  if (is_in_memory(made_)) {
    memory_[made_] = std::make_unique_for_overwrite<FrameBuffer>();
  } else if (made_ == memory_.size()) {
    const std::filesystem::path path = folder_ / ".spool";
    spool_for_writing_ = File::open_for_writing(path);
    spool_for_reading_ = File::open(path, Failure::system);
    std::filesystem::remove(path);
  }
  return made_++;
}

void FrameStore::give_back(Cell cell) {
  const std::lock_guard guard(mutex_);
  (is_in_memory(cell) ? free_in_memory_ : free_in_spool_).push_back(cell);
}

void FrameStore::write(Cell cell, std::uint32_t offset, std::span<const std::byte> bytes) const {
  FST_ASSERT(offset + bytes.size() <= frame_bytes);
  if (!is_in_memory(cell)) return spool_for_writing_.write(spool_offset(cell) + offset, bytes);
  std::ranges::copy(bytes, memory_[cell]->data() + offset);
}

void FrameStore::read(Cell cell, std::uint32_t offset, std::span<std::byte> into) const {
  FST_ASSERT(offset + into.size() <= frame_bytes);
  if (!is_in_memory(cell)) return spool_for_reading_.read(spool_offset(cell) + offset, into);
  std::copy_n(memory_[cell]->data() + offset, into.size(), into.data());
}

}  // namespace fst
