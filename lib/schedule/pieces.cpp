#include "schedule/pieces.hpp"

#include <algorithm>
#include <tuple>

namespace fst {
namespace {

std::uint32_t narrow(std::uint64_t value) { return static_cast<std::uint32_t>(value); }

class PieceCutter {
 public:
  PieceCutter(const Catalog& catalog, const Layout& layout, const Schedule& schedule, const Window& window,
              std::vector<Piece>& pieces)
      : catalog_(catalog), layout_(layout), schedule_(schedule), window_(window), pieces_(pieces) {}

  void cut_source(std::uint32_t index) {
    const ScratchCopy* scratch_copy = schedule_.scratch_copy(index);
    if (scratch_copy != nullptr && !window_.from_scratch) fill_scratch_copy(index, *scratch_copy);
    for (const std::uint32_t rect_index : schedule_.rects_near(index, window_.range())) {
      const CopyRect& rect = layout_.rects[rect_index];
      const bool deferred = scratch_copy != nullptr && needs_peaks(rect);
      if (deferred == window_.from_scratch) cut_rect(rect, deferred ? scratch_copy : nullptr);
    }
  }

 private:
  void fill_scratch_copy(std::uint32_t index, const ScratchCopy& scratch_copy) {
    const SourceTensor& source = catalog_.tensors[index];
    const auto on_each_device = [&](Piece piece) {
      for (piece.device = 0; piece.device < schedule_.device_count(); ++piece.device) {
        if ((scratch_copy.devices >> piece.device & 1) != 0) pieces_.push_back(piece);
      }
    };
    const Extent whole{source.offset, 1, source.bytes, source.bytes};
    clip(whole, 1, window_.range(), [&](const Cells& bytes) {
      on_each_device({.op = {.rows = 1, .cols = narrow(bytes.cols)},
                      .source = within(whole, 1, bytes),
                      .target = {scratch_copy.offset + bytes.col, 1, bytes.cols, bytes.cols}});
    });
    if (!scratch_copy.for_peaks) return;

    const auto rects = schedule_.rects_from(index);
    const auto quantizing =
        std::ranges::find_if(rects, [&](auto i) { return needs_peaks(layout_.rects[i]); });
    const std::uint64_t size = element_bytes(source.dtype);
    const std::uint64_t row_bytes = last_dimension(source.shape) * size;
    const Extent matrix{source.offset, source.bytes / row_bytes, row_bytes, row_bytes};
    clip(matrix, size, window_.range(), [&](const Cells& piece) {
      on_each_device({.op = {.rows = narrow(piece.rows),
                             .cols = narrow(piece.cols),
                             .conversion = Conversion::find_peaks,
                             .from = source.dtype,
                             .grid = layout_.rects[*quantizing].grid,
                             .matrix_cols = narrow(row_bytes / size),
                             .first_row = narrow(piece.row),
                             .first_col = narrow(piece.col)},
                      .source = within(matrix, size, piece),
                      .scales = scratch_copy.peaks_offset});
    });
  }

  void cut_rect(CopyRect rect, const ScratchCopy* peaks) {
    const SourceTensor& source = catalog_.tensors[rect.source];
    const Output& output = layout_.outputs[rect.output];
    Piece piece{.op = {.conversion = rect.conversion,
                       .from = type_read(rect, source),
                       .to = output.dtype,
                       .transposed = rect.transposed,
                       .scale_type = layout_.quantized_to.value_or(DType::f32),
                       .grid = rect.grid,
                       .matrix_cols = narrow(last_dimension(source.shape))},
                .device = schedule_.routes[rect.output].device,
                .output = rect.output};
    if (peaks != nullptr) piece.scales = peaks->peaks_offset;
    if (rect.conversion == Conversion::dequantize) {
      piece.scales = schedule_.scratch_copy(rect.scale_source)->offset;
      piece.op.scale_type = catalog_.tensors[rect.scale_source].dtype;
    }
    const bool scaled = piece.scales || needs_peaks(rect);
    if (!scaled && !rect.transposed && output.row_stride == 0 && rect.cols == rect.source_cols &&
        rect.cols == rect.to_pitch) {  // one run of bytes at both ends, so one op rather than three
      rect.col += rect.row * rect.cols;
      rect.source_cols = rect.to_pitch = rect.cols *= rect.rows;
      rect.row = 0;
      rect.rows = 1;
    }

    if (piece.op.is_byte_copy()) piece.op.from = piece.op.to = DType::u8;
    const std::uint64_t from_size = element_bytes(piece.op.from);
    const std::uint64_t to_size = element_bytes(piece.op.to);
    const Extent target{bytes_of(output.dtype, rect.to), 0, 0, bytes_of(output.dtype, rect.to_pitch)};
    const auto add_piece = [&](const Cells& at) {
      piece.op.rows = narrow(at.rows);
      piece.op.cols = narrow(at.cols);
      piece.op.first_row = scaled ? narrow(rect.row + at.row) : 0;
      piece.op.first_col = scaled ? narrow(rect.col + at.col) : 0;
      piece.target = within(target, to_size, rect.transposed ? Cells{at.col, at.cols, at.row, at.rows} : at);
      if (peaks != nullptr) piece.in_scratch = peaks->offset + (piece.source.offset - source.offset);
      pieces_.push_back(piece);
    };

    if (needs_peaks(rect) && peaks == nullptr) {  // windows hold whole rows, and the op reads whole rows
      const Extent rows = source_extent(rect, source);
      piece.lead = rect.col * from_size;
      clip(rows, rows.row_bytes, window_.range(), [&](const Cells& at) {
        piece.source = within(rows, rows.row_bytes, at);
        add_piece({at.row, at.rows, 0, rect.cols});
      });
    } else if (rect.conversion == Conversion::make_scale) {
      // It reads only the peaks, so the first window does all of it.
      piece.source = {source.offset, 1, 0, 0};
      if (window_.begin <= source.offset) add_piece({0, rect.rows, 0, rect.cols});
    } else {
      rect.conversion = Conversion::none;  // its own rectangle, not all that its peaks came from
      const Extent extent = source_extent(rect, source);
      clip(extent, from_size, window_.range(), [&](const Cells& at) {
        piece.source = within(extent, from_size, at);
        add_piece(at);
      });
    }
  }

  const Catalog& catalog_;
  const Layout& layout_;
  const Schedule& schedule_;
  const Window& window_;
  std::vector<Piece>& pieces_;
};

}  // namespace

void cut_pieces(const Catalog& catalog, const Layout& layout, const Schedule& schedule, const Window& window,
                std::vector<Piece>& pieces) {
  pieces.clear();
  PieceCutter cutter(catalog, layout, schedule, window, pieces);
  for (const std::uint32_t source : schedule.sources_of(window)) cutter.cut_source(source);
  std::ranges::sort(pieces, {}, [](const Piece& piece) { return std::tie(piece.device, piece.source); });
}

}  // namespace fst
