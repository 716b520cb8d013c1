#include "verify/reference.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "io/mount.hpp"
#include "io/unchanged.hpp"
#include "ops/crc.hpp"
#include "ops/numerics.hpp"
#include "sys/fail.hpp"
#include "sys/numbers.hpp"
#include "sys/text.hpp"
#include "verify/download.hpp"

namespace fst {
namespace {

float value_at(DType type, std::span<const std::byte> codes, std::uint64_t index) {
  return with_decoder(type, [&]<class Format>(Format) {
    typename Format::Bits code;
    std::memcpy(&code, &codes[index * sizeof code], sizeof code);
    return Format::decode(code);
  });
}

void put_value(DType type, float value, std::byte* out) {
  with_encoder(type, [&]<class Format>(Format) {
    const auto code = Format::encode(value);
    std::memcpy(out, &code, sizeof code);
  });
}

/// Opens a file anew for each piece, which shows whether it has changed. But a streaming mount would then
/// start a download each time, so there one thread reads in order and keeps its file open.
class SourceFiles {
 public:
  explicit SourceFiles(const Catalog& catalog)
      : catalog_(catalog),
        are_streamed_(!are_remote() && !catalog.files.empty() &&
                      mount_of(reopen(catalog.files[0])).kind == Mount::Kind::streaming) {}

  [[nodiscard]] bool are_remote() const { return catalog_.tree->is_remote(); }
  [[nodiscard]] bool are_streamed() const { return are_streamed_; }

  std::shared_ptr<FileHandle> open(std::uint32_t file) {
    if (!are_streamed_) return catalog_.open_data(file);
    if (!last_ || last_file_ != file) last_ = catalog_.open_data(file);
    last_file_ = file;
    return last_;
  }

 private:
  const Catalog& catalog_;
  bool are_streamed_;
  std::uint32_t last_file_ = 0;
  std::shared_ptr<FileHandle> last_;
};

/// Reads a source's elements, through a buffer so that narrow rows don't cost a system call or a request
/// each.
class SourceReader {
 public:
  SourceReader(SourceFiles& files, const SourceTensor& source, std::optional<DType> read_as = std::nullopt)
      : source_(source),
        type_(read_as.value_or(source_.dtype)),
        file_(files.open(source_.file)),
        buffer_bytes_(files.are_remote() ? 4 * MiB : 64 * KiB) {}

  /// Nothing from this element on is read ahead.
  void end_at(std::uint64_t element) { end_ = std::min(end_, bytes_of(type_, element)); }

  std::span<const std::byte> elements(std::uint64_t first, std::uint64_t count) {
    return bytes_at(bytes_of(type_, first), bytes_of(type_, count));
  }

  std::span<const std::byte> bytes_at(std::uint64_t begin, std::uint64_t bytes) {
    if (begin < start_ || begin + bytes > start_ + buffer_.size()) {
      start_ = begin;
      // A large read wants no more, since it may be a stretch of one long row.
      const bool reads_ahead = bytes < MiB && begin < end_;
      buffer_.resize(std::max(bytes, reads_ahead ? std::min(buffer_bytes_, end_ - begin) : 0));
      file_->read(source_.offset + begin, buffer_);
    }
    return std::span(buffer_).subspan(begin - start_, bytes);
  }

 private:
  const SourceTensor& source_;
  DType type_;
  std::shared_ptr<FileHandle> file_;
  std::uint64_t buffer_bytes_;
  std::uint64_t end_ = source_.bytes;
  std::uint64_t start_ = 0;
  std::vector<std::byte> buffer_;
};

class Reference {
 public:
  Reference(const Catalog& catalog, SourceFiles& files, const Layout& layout)
      : catalog_(catalog), files_(files), layout_(layout) {}

  std::vector<std::byte> compute(const Block& block) {
    const Output& output = layout_.outputs[block.output];
    std::vector<std::byte> bytes(block.bytes);
    for (const CopyRect& rect : layout_.rects_of(output)) fill(rect, output, block.offset, bytes);
    return bytes;
  }

 private:
  using Scales = std::shared_ptr<const std::vector<float>>;

  /// Writes what the rectangle puts into the bytes from `offset` on.
  void fill(const CopyRect& rect, const Output& output, std::uint64_t offset, std::span<std::byte> bytes) {
    const std::uint64_t end = offset + bytes.size();
    const std::uint64_t lines = rect.transposed ? rect.cols : rect.rows;
    const std::uint64_t line_length = rect.transposed ? rect.rows : rect.cols;
    if (bytes_of(output.dtype, rect.to) >= end) return;
    if (bytes_of(output.dtype, rect.to + ((lines - 1) * rect.to_pitch) + line_length) <= offset) return;

    const SourceTensor& source = catalog_.tensors[rect.source];
    SourceReader reader(files_, source, rect.read_as);
    const Scales scales = scales_for(rect);
    const std::uint64_t size = bits_of(output.dtype) / 8;
    const std::uint64_t col_step = rect.transposed ? rect.to_pitch : 1;
    const std::uint64_t row_step = rect.transposed ? 1 : rect.to_pitch;
    const std::uint64_t first_element = offset * 8 / bits_of(output.dtype);
    const std::uint64_t end_element = end * 8 / bits_of(output.dtype);
    const std::uint64_t end_row =
        row_step == 0 ? rect.rows : std::min(rect.rows, divide_up(end_element - rect.to, row_step));
    reader.end_at(((rect.row + end_row - 1) * rect.source_cols) + rect.col + rect.cols);
    const bool skips_rows = !rect.transposed && first_element > rect.to;
    for (std::uint64_t r = skips_rows ? (first_element - rect.to) / row_step : 0; r < rect.rows; ++r) {
      const std::uint64_t from = ((rect.row + r) * rect.source_cols) + rect.col;
      const std::uint64_t to = bytes_of(output.dtype, rect.to + (r * row_step));
      if (to >= end) break;
      if (size == 0) {  // sub-byte elements are only ever copied, in whole bytes
        const std::uint64_t first = std::max(to, offset);
        const std::uint64_t last = std::min(to + bytes_of(output.dtype, rect.cols), end);
        if (first >= last) continue;
        std::ranges::copy(reader.bytes_at(bytes_of(source.dtype, from) + (first - to), last - first),
                          &bytes[first - offset]);
        continue;
      }
      const std::uint64_t first = offset > to ? divide_up(offset - to, col_step * size) : 0;
      const std::uint64_t last = std::min(rect.cols, divide_up(end - to, col_step * size));
      if (first >= last) continue;
      std::byte* out = &bytes[to + (first * col_step * size) - offset];
      if (rect.conversion == Conversion::make_scale) {
        for (std::uint64_t c = first; c < last; ++c)
          put_value(DType::f32, (*scales)[from + c], out + ((c - first) * col_step * size));
        continue;
      }
      const auto in = reader.elements(from + first, last - first);
      if (rect.conversion == Conversion::none && !rect.transposed) {
        std::ranges::copy(in, out);
        continue;
      }
      const std::uint64_t first_scale =
          scales ? first_scale_of(rect.grid, rect.source_cols, rect.row + r) : 0;
      for (std::uint64_t c = first; c < last; ++c) {
        const float scale = scales ? (*scales)[first_scale + ((rect.col + c) / rect.grid.block_cols)] : 1;
        convert(rect.conversion, type_read(rect, source), in, c - first, scale, output.dtype,
                out + ((c - first) * col_step * size));
      }
    }
  }

  static void convert(Conversion conversion, DType from, std::span<const std::byte> in, std::uint64_t i,
                      float scale, DType to, std::byte* out) {
    switch (conversion) {
      case Conversion::none: std::memcpy(out, &in[bytes_of(from, i)], bytes_of(from, 1)); break;
      case Conversion::general_cast: {
        std::uint64_t code = 0;
        std::memcpy(&code, &in[bytes_of(from, i)], bytes_of(from, 1));
        code = cast_code(from, to, code);
        std::memcpy(out, &code, bytes_of(to, 1));
        break;
      }
      // By value rather than by code, so that this checks the pipeline's short cut.
      case Conversion::to_fnuz: put_value(to, value_at(from, in, i) / 2, out); break;
      case Conversion::double_scale: put_value(to, value_at(from, in, i) * 2, out); break;
      case Conversion::dequantize: put_value(to, value_at(from, in, i) * scale, out); break;
      case Conversion::quantize:
        put_value(to, scaled_and_clamped(value_at(from, in, i), scale, quantized_limit(to)), out);
        break;
      default: put_value(to, value_at(from, in, i), out);
    }
  }

  static std::uint64_t first_scale_of(const ScaleGrid& grid, std::uint64_t cols, std::uint64_t row) {
    const std::uint64_t matrix = row / grid.matrix_rows;
    const std::uint64_t block_row =
        (matrix * divide_up(grid.matrix_rows, grid.block_rows)) + (row % grid.matrix_rows / grid.block_rows);
    return block_row * divide_up(cols, grid.block_cols);
  }

  /// Null unless the rectangle is scaled. Remembered, since a weight's scales take a pass over all of it.
  Scales scales_for(const CopyRect& rect) {
    const bool makes = needs_peaks(rect);
    if (!makes && rect.conversion != Conversion::dequantize) return nullptr;
    std::unique_lock lock(mutex_);
    constexpr std::size_t remembered = 64;
    if (!scales_.contains(rect.source) && scales_.size() >= remembered) scales_.clear();
    std::shared_ptr<Entry>& slot = scales_[rect.source];
    if (!slot) slot = std::make_shared<Entry>();
    const std::shared_ptr<Entry> entry = slot;
    lock.unlock();
    const std::lock_guard entry_lock(entry->mutex);
    if (entry->scales.empty()) entry->scales = makes ? make_scales(rect) : read_scales(rect.scale_source);
    return {entry, &entry->scales};
  }

  [[nodiscard]] std::vector<float> read_scales(std::uint32_t index) const {
    const SourceTensor& source = catalog_.tensors[index];
    SourceReader reader(files_, source);
    std::vector<float> scales(element_count(source.shape));
    for (std::size_t i = 0; i < scales.size(); ++i)
      scales[i] = value_at(source.dtype, reader.elements(i, 1), 0);
    return scales;
  }

  [[nodiscard]] std::vector<float> make_scales(const CopyRect& rect) const {
    const SourceTensor& source = catalog_.tensors[rect.source];
    const std::uint64_t cols = source.shape.back();
    const std::uint64_t rows = element_count(source.shape) / cols;
    std::vector<float> scales(first_scale_of(rect.grid, cols, rows - 1) +
                              divide_up(cols, rect.grid.block_cols));
    SourceReader reader(files_, source);
    for (std::uint64_t r = 0; r < rows; ++r) {
      const auto row = reader.elements(r * cols, cols);
      const std::uint64_t first = first_scale_of(rect.grid, cols, r);
      for (std::uint64_t c = 0; c < cols; ++c) {
        const float value = value_at(source.dtype, row, c);
        float& peak = scales[first + (c / rect.grid.block_cols)];
        if (is_finite(value)) peak = std::max({peak, value, -value});
      }
    }
    for (float& peak : scales)
      peak = scale_for_peak(magnitude_bits(peak), layout_.quantized_to.value_or(DType::i8));
    return scales;
  }

  struct Entry {
    std::mutex mutex;
    std::vector<float> scales;
  };

  const Catalog& catalog_;
  SourceFiles& files_;
  const Layout& layout_;
  std::mutex mutex_;
  std::map<std::uint32_t, std::shared_ptr<Entry>> scales_;
};

}  // namespace

std::vector<Difference> recompute(const Catalog& catalog, const Layout& layout,
                                  std::span<const Tensor> tensors, std::span<const std::uint32_t> outputs,
                                  const std::vector<std::shared_ptr<Device>>& devices,
                                  const OnProgress& on_progress) {
  SourceFiles files(catalog);
  std::vector<std::uint32_t> in_order(outputs.begin(), outputs.end());
  if (files.are_streamed()) {
    std::ranges::stable_sort(in_order, {},
                             [&](std::uint32_t output) -> std::pair<std::uint32_t, std::uint64_t> {
                               const auto rects = layout.rects_of(layout.outputs[output]);
                               if (rects.empty()) return {};
                               const SourceTensor& source = catalog.tensors[rects[0].source];
                               return {source.file, source.offset};
                             });
  }
  std::vector<Block> blocks;
  for (const std::uint32_t output : in_order) append_blocks(layout, output, blocks);
  struct Outcome {
    std::uint32_t linear = 0;
    std::optional<std::uint64_t> wrong_byte;
  };
  std::vector<Outcome> outcomes(blocks.size());
  Reference reference(catalog, files, layout);
  const auto compare = [&](const Block& block, std::span<const std::byte> loaded) {
    const std::vector<std::byte> right = reference.compute(block);
    Outcome& outcome = outcomes[&block - blocks.data()];
    outcome.linear = crc_extend(0, right);
    if (loaded.empty() || std::memcmp(right.data(), loaded.data(), right.size()) == 0) return;
    outcome.wrong_byte = block.offset + (std::ranges::mismatch(right, loaded).in1 - right.begin());
  };
  visit_blocks(layout, tensors, blocks, devices, compare, "recomputing", on_progress,
               files.are_streamed() ? 1 : most_visiting_threads);

  std::vector<Difference> differences;
  std::size_t i = 0;
  for (const std::uint32_t output : in_order) {
    Outcome whole;
    for (; i < blocks.size() && blocks[i].output == output; ++i) {
      whole.linear = crc_shift(crc_powers(), whole.linear, blocks[i].bytes) ^ outcomes[i].linear;
      if (!whole.wrong_byte) whole.wrong_byte = outcomes[i].wrong_byte;
    }
    if (whole.wrong_byte || crc_finish(whole.linear, tensors[output].bytes) != tensors[output].crc32) {
      differences.push_back({output, whole.wrong_byte});
    }
  }
  return differences;
}

std::string describe(const Catalog& catalog, const Layout& layout, const Difference& difference) {
  const Output& output = layout.outputs[difference.output];
  std::string text = "tensor " + label_of(layout, output.name, output.rank);
  if (difference.byte) text += fmt::format(", first at its byte {}", *difference.byte);
  for (const CopyRect& rect : layout.rects_of(output)) {
    const SourceTensor& source = catalog.tensors[rect.source];
    std::uint64_t element = (rect.row * rect.source_cols) + rect.col;
    std::uint64_t byte_in_element = 0;
    if (difference.byte) {
      const std::uint64_t index = *difference.byte * 8 / bits_of(output.dtype);
      if (index < rect.to) continue;
      std::uint64_t r = rect.to_pitch == 0 ? 0 : (index - rect.to) / rect.to_pitch;
      std::uint64_t c = index - rect.to - (r * rect.to_pitch);
      if (rect.transposed) std::swap(r, c);
      if (r >= rect.rows || c >= rect.cols) continue;
      element += (r * rect.source_cols) + c;
      if (rect.conversion == Conversion::none)
        byte_in_element = *difference.byte - bytes_of(output.dtype, index);
    }
    if (rect.conversion == Conversion::make_scale) element = 0;
    return text + fmt::format(", from {} at offset {}", printable(catalog.files[source.file].path),
                              source.offset + bytes_of(type_read(rect, source), element) + byte_in_element);
  }
  return text;
}

}  // namespace fst
