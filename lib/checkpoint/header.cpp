#include "checkpoint/header.hpp"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "checkpoint/header_json.hpp"
#include "checkpoint/impostor.hpp"
#include "checkpoint/name_table.hpp"
#include "sys/fail.hpp"
#include "sys/json_writer.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// The length of the JSON, once it is known to be within the limit and the file.
std::uint64_t json_length(std::string_view start, std::uint64_t file_bytes, const std::string& path) {
  if (file_bytes < header_length_bytes) {
    refuse_impostor(path, start);
    fail(Failure::checkpoint, "{} is {}, too small for a safetensors file. Download it again.",
         printable(path), file_bytes == 0 ? "empty" : "truncated to " + format_count(file_bytes, "byte"));
  }
  std::uint64_t length = 0;
  for (std::size_t i = header_length_bytes; i-- > 0;)
    length = length << 8 | static_cast<std::uint8_t>(start[i]);
  if (length > 0 && length <= std::min(header_limit_bytes, file_bytes - header_length_bytes)) return length;

  refuse_impostor(path, start);
  if (length == 0) {
    fail(Failure::checkpoint,
         "{} is damaged: its first 8 bytes, which give the length of its header, are zero. Download or copy "
         "it again.",
         printable(path));
  }
  if (length > header_limit_bytes) {
    fail(Failure::checkpoint,
         "{} is not a safetensors file, or its header is too large: it starts with {}, which declares {} "
         "bytes of header, and the limit is {}. Check that it is the right file.",
         printable(path), quote(start.substr(0, 24)), length, header_limit_bytes);
  }
  fail(Failure::checkpoint,
       "{} is truncated: it has {} bytes, and its header alone needs {}. Download or copy it again.",
       printable(path), file_bytes, header_length_bytes + length);
}

/// A stretch of zeros is a hole that a transfer never filled, which a parser's complaint would hide.
void refuse_hole(const std::string& path, std::string_view header) {
  constexpr std::size_t shortest_hole = 8;  // a writer that pads with NULs adds fewer
  const std::size_t at = header.find(std::string(shortest_hole, '\0'), header_length_bytes);
  if (at == std::string_view::npos) return;
  fail(Failure::checkpoint,
       "{} is damaged: its header is zero-filled from byte {}, as an interrupted download leaves it. "
       "Download or copy it again.",
       printable(path), at);
}

/// Of entries with one name the last counts, as in the reference.
void drop_replaced_entries(Header& header) {
  std::vector<SourceTensor>& tensors = header.tensors;
  NameTable table(tensors);
  std::vector<bool> replaced(tensors.size());
  std::optional<std::size_t> example;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (const auto before = table.put(i)) {
      replaced[*before] = true;
      example = before;
    }
  }
  if (!example) return;
  header.diagnostics.warn("tensor-repeated",
                          fmt::format("{} has more than one entry for tensor {}; the last one counts",
                                      printable(header.file.path), quote(tensors[*example].name)),
                          tensors[*example].name);
  std::vector<SourceTensor> kept;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!replaced[i]) kept.push_back(std::move(tensors[i]));
  }
  tensors = std::move(kept);
}

[[noreturn]] void refuse_entry(const Header& header, const SourceTensor& tensor, std::string_view cause) {
  fail(Failure::checkpoint, "{}: tensor {}: {}. Download the file again, or mend the program that wrote it.",
       printable(header.file.path), quote(tensor.name), cause);
}

void check_entry_size(const Header& header, const SourceTensor& tensor) {
  if (const std::uint64_t end = tensor.offset + tensor.bytes; end < tensor.offset) {
    refuse_entry(header, tensor,
                 fmt::format("its data ends at {}, before it begins at {}", end, tensor.offset));
  }
  const auto refuse = [&](std::string_view cause) {
    const auto shown = std::span(tensor.shape).first(std::min<std::size_t>(tensor.shape.size(), 80));
    refuse_entry(header, tensor,
                 fmt::format("{} of shape {} {}", name_of(tensor.dtype), format_shape(shown), cause));
  };
  std::uint64_t bits = 1;
  bool overflows = false;
  for (const std::uint64_t extent : tensor.shape) overflows |= __builtin_mul_overflow(bits, extent, &bits);
  overflows |= __builtin_mul_overflow(bits, bits_of(tensor.dtype), &bits);
  if (overflows) refuse("overflows a 64-bit size");
  if (bits % 8 != 0) refuse("does not end on a byte boundary");
  if (bits / 8 != tensor.bytes) {
    refuse(fmt::format("takes {} bytes, but its data_offsets span {}", bits / 8, tensor.bytes));
  }
}

/// Requires the tensors to tile the data from 0, and gives the bytes that they cover.
std::uint64_t check_tiling(Header& header) {
  const auto extent = [](const SourceTensor& tensor) { return std::pair(tensor.offset, tensor.bytes); };
  if (!std::ranges::is_sorted(header.tensors, {}, extent)) std::ranges::sort(header.tensors, {}, extent);
  std::uint64_t end = 0;
  const SourceTensor* previous = nullptr;
  for (const SourceTensor& tensor : header.tensors) {
    check_entry_size(header, tensor);
    if (tensor.offset > end) {
      refuse_entry(
          header, tensor,
          fmt::format("there is a hole before it: no tensor covers data bytes {} to {}", end, tensor.offset));
    }
    if (previous != nullptr && tensor.offset < end) {
      refuse_entry(header, tensor,
                   fmt::format("it begins at data byte {} and so overlaps {}, which ends at {}",
                               tensor.offset, quote(previous->name), end));
    }
    end += tensor.bytes;
    previous = &tensor;
  }
  return end;
}

void check_file_size(Header& header, std::uint64_t data_bytes, bool allow_trailing_bytes) {
  const SourceFile& file = header.file;
  const std::uint64_t present = file.identity.size - file.data_offset;
  const std::uint64_t described = file.data_offset + std::min(data_bytes, UINT64_MAX - file.data_offset);
  if (data_bytes > present) {
    const auto cut = std::ranges::find_if(header.tensors, [&](const SourceTensor& tensor) {
      const std::uint64_t end = tensor.offset + tensor.bytes;
      return (header.frames ? header.frames->stored({0, end}).size() : end) > present;
    });
    fail(Failure::checkpoint,
         "{} is truncated: it has {} bytes, and its header describes {}. The first tensor cut off is {}. "
         "Download or copy it again.",
         printable(file.path), file.identity.size, described, quote(cut->name));
  }
  if (data_bytes == present) return;
  const std::string trailing = fmt::format("{} has {} after its last tensor", printable(file.path),
                                           format_count(present - data_bytes, "trailing byte"));
  if (!allow_trailing_bytes) {
    fail(Failure::checkpoint,
         "{}: it has {} bytes, and its header describes {}. Download it again, or pass "
         "--allow-trailing-bytes to load it anyway.",
         trailing, file.identity.size, described);
  }
  header.diagnostics.warn("trailing-bytes", trailing);
}

/// Leaves the tensors' offsets counted from the start of the data.
Header parse_entries(std::string start, std::uint64_t file_bytes, const std::string& path) {
  const std::uint64_t length = json_length(start, file_bytes, path);
  Header header;
  header.file = {.path = path, .identity = {.size = file_bytes}, .data_offset = header_length_bytes + length};
  start.resize(header.file.data_offset + header_padding_bytes);
  try {
    parse_header_json(std::string_view(start).substr(header_length_bytes, length), header);
  } catch (const Error&) {
    refuse_impostor(path, start);
    refuse_hole(path, std::string_view(start).substr(0, header.file.data_offset));
    throw;
  }
  drop_replaced_entries(header);
  return header;
}

Header parse_packed_header(std::string_view start, std::uint64_t file_bytes, const std::string& path,
                           bool allow_trailing_bytes) {
  PackedHead head = parse_packed_head(start, file_bytes, path);
  Header header = parse_entries(std::string(head.header), file_bytes, path);
  header.frames = std::make_shared<const FrameTable>(std::move(head.frames));
  const FrameTable& frames = *header.frames;
  if (const std::uint64_t covered = check_tiling(header); covered != frames.data_bytes()) {
    fail(Failure::checkpoint,
         "{} is damaged: its tensors take {} bytes, and its frames hold {}. Pack the original checkpoint "
         "again.",
         printable(path), covered, frames.data_bytes());
  }
  header.file.data_offset = frames.start_of(0);
  check_file_size(header, frames.start_of(frames.count()) - frames.start_of(0), allow_trailing_bytes);
  return header;
}

}  // namespace

Header parse_header(std::string start, std::uint64_t file_bytes, const std::string& path,
                    bool allow_trailing_bytes) {
  if (starts_as_packed(start)) return parse_packed_header(start, file_bytes, path, allow_trailing_bytes);
  Header header = parse_entries(std::move(start), file_bytes, path);
  check_file_size(header, check_tiling(header), allow_trailing_bytes);
  for (SourceTensor& tensor : header.tensors) tensor.offset += header.file.data_offset;
  return header;
}

std::string encode_header(std::span<const HeaderEntry> tensors, std::span<const MetadataEntry> metadata,
                          std::uint64_t alignment) {
  JsonWriter json(0);
  json.begin_object().key("__metadata__").begin_object();
  if (std::ranges::count(metadata, "format", &MetadataEntry::name) == 0) json.field("format", "pt");
  for (const auto& [name, value] : metadata) json.field(name, value);
  json.end();
  std::uint64_t end = 0;
  for (const auto& [name, dtype, shape] : tensors) {
    const std::uint64_t begin = std::exchange(end, end + bytes_of(dtype, element_count(shape)));
    json.key(name).begin_object().field("dtype", name_of(dtype)).field("shape", shape);
    json.key("data_offsets").begin_array().value(begin).value(end).end().end();
  }
  std::string bytes = std::string(header_length_bytes, '\0') + json.finish();
  bytes.pop_back();  // the format pads with spaces, not with a newline
  bytes.resize(round_up(bytes.size(), alignment), ' ');
  const std::uint64_t length = bytes.size() - header_length_bytes;
  std::memcpy(bytes.data(), &length, sizeof length);
  return bytes;
}

Header read_header(const std::string& path, bool allow_trailing_bytes, const Source& source) {
  const std::unique_ptr<FileHandle> file = source.open(path);
  const FileIdentity identity = file->identity();

  std::string start;
  const auto read_up_to = [&](std::uint64_t end) {
    const std::size_t had = start.size();
    if (end <= had) return;
    start.reserve(end + header_padding_bytes);
    start.resize(end);
    file->read(had, std::as_writable_bytes(std::span(start).subspan(had)));
  };
  read_up_to(std::min(identity.size, 4 * KiB));
  read_up_to(starts_as_packed(start) ? packed_head_bytes(start, identity.size, path)
                                     : header_length_bytes + json_length(start, identity.size, path));
  // Two models of one kind have the same header, so some of the data has to tell them apart.
  if (file->may_be_renumbered()) read_up_to(std::min(identity.size, start.size() + (64 * KiB)));

  auto witness = std::make_shared<FileWitness>(start);
  Header header = parse_header(std::move(start), identity.size, path, allow_trailing_bytes);
  header.file.identity = identity;
  header.file.witness = std::move(witness);
  return header;
}

}  // namespace fst
