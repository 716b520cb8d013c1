#include "checkpoint/packed.hpp"

#include <array>
#include <bit>
#include <cstring>
#include <mutex>
#include <optional>

#include "checkpoint/header.hpp"
#include "ops/crc.hpp"
#include "ops/packing.hpp"
#include "sys/assert.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// As the length of a safetensors header this is far too large, so every other loader refuses the file.
constexpr std::string_view packed_signature = "FSTPACK\n";
constexpr std::uint32_t packed_format_version = 1;

/// The table then takes 64 MiB.
constexpr std::uint64_t most_packed_data_bytes = 1024 * GiB;

struct Preamble {
  std::array<char, packed_signature.size()> signature{};
  std::uint32_t version = packed_format_version;
  std::uint32_t crc = 0;  ///< of the rest of the head
  std::uint64_t data_bytes = 0;
  std::uint64_t json_bytes = 0;  ///< the start of the safetensors header
};
static_assert(std::endian::native == std::endian::little && sizeof(Preamble) == packed_preamble_bytes &&
              sizeof(FrameEntry) == 8);

constexpr std::uint64_t packed_header_offset = offsetof(Preamble, json_bytes);

Preamble preamble_of(std::string_view start) {
  Preamble preamble;
  std::memcpy(&preamble, start.data(), sizeof preamble);
  return preamble;
}

std::uint32_t crc_of_head(std::string_view head) {
  const auto summed = std::as_bytes(std::span(head.substr(offsetof(Preamble, data_bytes))));
  return crc_finish(crc_extend(0, summed), summed.size());
}

[[noreturn]] void refuse_packed(const std::string& path, std::string_view cause) {
  fail(Failure::checkpoint, "{} is {}. Copy it again, or pack the original checkpoint again.",
       printable(path), cause);
}

class UnpackingHandle final : public FileHandle {
 public:
  UnpackingHandle(std::unique_ptr<FileHandle> file, std::shared_ptr<const FrameTable> frames,
                  std::string path)
      : file_(std::move(file)), frames_(std::move(frames)), path_(std::move(path)) {}

  [[nodiscard]] FileIdentity identity() const override { return file_->identity(); }

  void read(std::uint64_t offset, std::span<std::byte> into) const override {
    FST_ASSERT(offset + into.size() <= frames_->data_bytes());
    const std::lock_guard lock(mutex_);
    while (!into.empty()) {
      if (held_ != offset / frame_bytes) hold(offset / frame_bytes);
      const std::size_t bytes = std::min<std::size_t>(into.size(), unpacked_.size() - (offset % frame_bytes));
      std::memcpy(into.data(), &unpacked_[offset % frame_bytes], bytes);
      into = into.subspan(bytes);
      offset += bytes;
    }
  }

 private:
  void hold(std::uint64_t index) const {
    const Frame frame = frames_->frame(index);
    held_.reset();
    packed_.resize(frame.packed_bytes);
    unpacked_.resize(frame.bytes);
    file_->read(frames_->start_of(index), packed_);
    if (!unpack_frame(frame.packing, packed_, unpacked_) || crc_extend(0, unpacked_) != frame.crc) {
      fail(Failure::integrity,
           "checksum mismatch: {} is damaged between offsets {} and {}. Copy it again, or pack the original "
           "checkpoint again.",
           printable(path_), frames_->start_of(index), frames_->start_of(index + 1));
    }
    held_ = index;
  }

  std::unique_ptr<FileHandle> file_;
  std::shared_ptr<const FrameTable> frames_;
  std::string path_;
  // The last frame is kept, since readers of rows come back to it.
  mutable std::mutex mutex_;
  mutable std::optional<std::uint64_t> held_;
  mutable std::vector<std::byte> packed_;
  mutable std::vector<std::byte> unpacked_;
};

}  // namespace

FrameTable::FrameTable(std::vector<FrameEntry> entries, std::uint64_t data_bytes, std::uint64_t first_frame,
                       const std::string& path)
    : entries_(std::move(entries)), data_bytes_(data_bytes) {
  FST_ASSERT(count() == divide_up(data_bytes, frame_bytes));
  starts_.reserve(count() + 1);
  starts_.push_back(first_frame);
  for (std::uint64_t i = 0; i < count(); ++i) {
    const std::uint32_t bytes = entries_[i].groups * group_bytes;
    const unsigned packing = entries_[i].packing;
    // The rests alone take half. That keeps a small hostile file from asking for any amount of work.
    const bool possible = packing == 0 ? bytes == unpacked_bytes(i)
                                       : bytes > unpacked_bytes(i) / 2 && bytes < unpacked_bytes(i);
    if (!possible || packing > static_cast<unsigned>(Packing::float32)) {
      refuse_packed(path, fmt::format("damaged: frame {} can't hold {} bytes in {} by method {}", i,
                                      unpacked_bytes(i), bytes, packing));
    }
    starts_.push_back(starts_.back() + bytes);
  }
}

std::uint32_t FrameTable::unpacked_bytes(std::uint64_t index) const {
  return std::min<std::uint64_t>(frame_bytes, round_up(data_bytes_, group_bytes) - (index * frame_bytes));
}

Frame FrameTable::frame(std::uint64_t index) const {
  static const std::uint32_t crc_of_zeros = crc_finish(0, frame_bytes);
  const FrameEntry& entry = entries_.at(index);
  const std::uint32_t bytes = unpacked_bytes(index);
  return {.packed_bytes = entry.groups * group_bytes,
          .bytes = bytes,
          .crc = entry.crc ^ (bytes == frame_bytes ? crc_of_zeros : crc_finish(0, bytes)),
          .packing = static_cast<Packing>(entry.packing)};
}

bool starts_as_packed(std::string_view start) { return start.starts_with(packed_signature); }

std::uint64_t packed_head_bytes(std::uint64_t header_bytes, std::uint64_t data_bytes) {
  const std::uint64_t table_bytes = divide_up(data_bytes, frame_bytes) * sizeof(FrameEntry);
  return round_up(packed_header_offset + header_bytes + table_bytes, group_bytes);
}

std::uint64_t packed_head_bytes(std::string_view start, std::uint64_t file_bytes, const std::string& path) {
  if (file_bytes < sizeof(Preamble)) refuse_packed(path, "truncated to " + format_count(file_bytes, "byte"));
  const Preamble preamble = preamble_of(start);
  if (preamble.version > packed_format_version) {
    fail(Failure::checkpoint,
         "{} was packed in format version {}, newer than the {} that this fst reads. Upgrade fst.",
         printable(path), preamble.version, packed_format_version);
  }
  if (preamble.version == 0) refuse_packed(path, "damaged: its format version is 0");
  if (preamble.json_bytes > header_limit_bytes || preamble.data_bytes > most_packed_data_bytes) {
    refuse_packed(
        path,
        fmt::format("damaged: it declares {} bytes of header and {} of data, and the limits are "
                    "{} and {}",
                    preamble.json_bytes, preamble.data_bytes, header_limit_bytes, most_packed_data_bytes));
  }
  const std::uint64_t bytes =
      packed_head_bytes(header_length_bytes + preamble.json_bytes, preamble.data_bytes);
  if (bytes > file_bytes) {
    refuse_packed(
        path, fmt::format("truncated: it has {} bytes, and its header alone needs {}", file_bytes, bytes));
  }
  return bytes;
}

std::string encode_packed_head(std::string_view header, std::uint64_t data_bytes,
                               std::span<const FrameEntry> entries) {
  FST_ASSERT(entries.size() == divide_up(data_bytes, frame_bytes) && data_bytes <= most_packed_data_bytes);
  Preamble preamble{.data_bytes = data_bytes};
  std::ranges::copy(packed_signature, preamble.signature.begin());
  std::string head(reinterpret_cast<const char*>(&preamble), packed_header_offset);
  head.append(header).append(reinterpret_cast<const char*>(entries.data()), entries.size_bytes());
  head.resize(round_up(head.size(), group_bytes));
  preamble.crc = crc_of_head(head);
  std::memcpy(head.data(), &preamble, packed_header_offset);
  return head;
}

PackedHead parse_packed_head(std::string_view start, std::uint64_t file_bytes, const std::string& path) {
  const std::string_view head = start.substr(0, packed_head_bytes(start, file_bytes, path));
  const Preamble preamble = preamble_of(head);
  if (crc_of_head(head) != preamble.crc) refuse_packed(path, "damaged: its header's checksum doesn't match");
  const std::string_view header =
      head.substr(packed_header_offset, header_length_bytes + preamble.json_bytes);
  std::vector<FrameEntry> entries(divide_up(preamble.data_bytes, frame_bytes));
  const std::string_view table = head.substr(packed_header_offset + header.size());
  const std::size_t table_bytes = entries.size() * sizeof(FrameEntry);
  table.copy(reinterpret_cast<char*>(entries.data()), table_bytes);
  if (table.find_first_not_of('\0', table_bytes) != std::string_view::npos)
    refuse_packed(path, "damaged: the padding after its table isn't zero");
  return {header, {std::move(entries), preamble.data_bytes, head.size(), path}};
}

std::unique_ptr<FileHandle> make_unpacking_handle(std::unique_ptr<FileHandle> file,
                                                  std::shared_ptr<const FrameTable> frames,
                                                  std::string path) {
  return std::make_unique<UnpackingHandle>(std::move(file), std::move(frames), std::move(path));
}

}  // namespace fst
