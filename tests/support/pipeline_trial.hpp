// Runs the pipeline on a small model, between a reader and a GPU that both misbehave.
#pragma once

#include <cerrno>
#include <thread>

#include "checkpoint/header.hpp"
#include "fst/fst.hpp"
#include "io/local_fetcher.hpp"
#include "ops/crc.hpp"
#include "ops/packing.hpp"
#include "pipeline/pipeline.hpp"
#include "plan/views.hpp"
#include "simulation/simulated_gpu.hpp"
#include "support/catch.hpp"
#include "support/temporary_folder.hpp"
#include "sys/copy.hpp"
#include "sys/fail.hpp"
#include "sys/parallel.hpp"
#include "verify/checks.hpp"

namespace fst::test {

struct ReadFaults {
  unsigned seed = 0;
  long failed_read = 0;
  long flipped_read = 0;
  bool whole_reads = false;
  std::atomic<long> submitted = 0;
  std::atomic<long> reads = 0;
};

/// Completes reads in any order, late, short or interrupted, and scribbles on a buffer as soon as it has it.
class UnrulyQueue final : public BlockQueue {
 public:
  explicit UnrulyQueue(ReadFaults& faults) : faults_(faults), random_(faults.seed) {}

  void submit(const BlockRead& read) override {
    std::ranges::fill(read.into, std::byte{0xee});
    waiting_.push_back(read);
    ++faults_.submitted;
  }

  Completion reap() override {
    std::swap(waiting_[random_() % waiting_.size()], waiting_.back());
    const BlockRead read = waiting_.back();
    waiting_.pop_back();
    const long number = ++faults_.reads;
    if (number == faults_.failed_read) return {read.tag, -EIO};
    const auto dice = number == faults_.flipped_read || faults_.whole_reads ? 15 : random_() % 16;
    if (dice < 2) return {read.tag, dice == 0 ? -EINTR : -EAGAIN};
    if (dice == 2) std::this_thread::sleep_for(std::chrono::microseconds(random_() % 300));
    const std::size_t bytes = dice < 6 ? 1 + (random_() % read.into.size()) : read.into.size();
    const ssize_t got =
        pread(read.file->file().descriptor(), read.into.data(), bytes, static_cast<off_t>(read.offset));
    if (number == faults_.flipped_read) read.into[got / 2] ^= std::byte{1};
    return {read.tag, got};
  }

  [[nodiscard]] bool is_asynchronous() const override { return true; }

 private:
  ReadFaults& faults_;
  std::minstd_rand random_;
  std::vector<BlockRead> waiting_;
};

enum class Storage : std::uint8_t { plain, with_checksums, packed };

/// A small Llama with one FP8 weight, at an odd offset in a temporary file.
class Trial {
 public:
  Trial(unsigned seed, const std::vector<std::pair<const char*, const char*>>& options, unsigned devices = 1,
        Storage storage = Storage::plain)
      : random_(seed), device_count_(devices) {
    reads.seed = faults.seed = seed;
    for (const auto& [name, value] : options) options_.set(name, value);
    write_checkpoint(storage);
    const Json config = parse_json(
        R"({"model_type": "llama", "hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2})",
        "config", Failure::usage);
    layout_ = make_layout(catalog_, config, {}, options_);
    ScheduleLimits limits{4096 * (1 + (random_() % 6)), 4096 * (1 + (random_() % 12)),
                          20'000 * (random_() % 4), needs_gathering(Path::bus, catalog_, layout_, devices)};
    if (storage == Storage::packed) {
      limits.window_bytes = frame_bytes * (1 + (random_() % 4));
      limits.stored_bytes = limits.window_bytes * 3 / 4;
    }
    schedule_ = make_schedule(catalog_, layout_, devices, limits);
    settings_ = {.path = Path::bus,
                 .threads = static_cast<unsigned>(1 + (random_() % 4)),
                 .depth = static_cast<unsigned>(1 + (random_() % 4)),
                 .slots = static_cast<unsigned>(1 + (random_() % 6)),
                 .chunk_bytes = 4096 * (1 + (random_() % 2))};
    if (storage == Storage::packed) settings_.areas = 1 + (random_() % 3);
    engine_ = {.direct = seed % 2 == 1 && direct_works_ ? Direct::on : Direct::off,
               .make_queue = [this](unsigned) { return std::make_unique<UnrulyQueue>(reads); }};
  }
  Trial(const Trial&) = delete;

  Report run(Verify verify) {
    return run(verify,
               *(options_.stream ? make_passing_destination(nullptr)
                                 : make_arena_destination(layout_, device_count_)),
               open_devices());
  }

  /// Copies the first weight's left half as it is, and its right half transposed and widened, into one buffer
  /// whose other bytes it gives.
  std::vector<std::byte> run_copies() {
    const Devices devices = open_devices();
    constexpr std::uint64_t size = 40'000;
    const auto memory = devices.front()->allocate(size);
    std::vector<PlacedRect> rects;
    split_copy(catalog_, 0,
               {.data = memory.get(), .shape = {{100, 48}}, .strides = {64, 1}, .source_strides = {96, 1}},
               rects);
    split_copy(catalog_, 0,
               {.data = memory.get() + 12'800,
                .dtype = DType::f32,
                .shape = {{100, 48}},
                .strides = {1, 128},
                .source_offset = 48,
                .source_strides = {96, 1}},
               rects);
    layout_ = layout_of_copies(catalog_, 0, rects);
    schedule_.limits.gathers = true;
    schedule_ = make_schedule(catalog_, layout_, 1, schedule_.limits);
    std::vector<Buffer> buffers;
    buffers.reserve(rects.size());
    for (const PlacedRect& placed : rects)
      buffers.push_back(
          {reinterpret_cast<std::byte*>(placed.memory.offset), placed.memory.end() - placed.memory.offset});
    run(Verify::full, *make_caller_destination(buffers, {}), devices);

    std::vector<std::byte> bytes(size);
    devices.front()->make_queue()->download(bytes.data(), memory.get(), size);
    std::vector<std::byte> others;
    for (std::uint64_t at = 0; at < size; ++at) {
      const bool written =
          at < 12'800 ? at % 128 < 96 : at < 12'800 + (48 * 512) && (at - 12'800) % 512 < 400;
      if (!written) others.push_back(bytes[at]);
    }
    return others;
  }

  void run_behind_a_stuck_stream(const OnProgress& on_progress) {
    run(Verify::fast, *make_caller_destination({}, {[] { return false; }}), open_devices(), on_progress);
  }

  /// Many threads copy into the cache, and few past it.
  void copy_from_mapping(bool past_cache) {
    engine_.io = Io::mmap;
    engine_.direct = Direct::off;
    if (!past_cache) settings_.threads = most_threads_past_cache + 1;
  }

  void borrow() {
    settings_.borrows = true;
    settings_.chunk_bytes = read_alignment;
  }

  /// The middle byte of a tensor, or of the frames that hold it.
  void damage(std::uint32_t tensor) {
    const SourceTensor& source = catalog_.tensors[tensor];
    Range stored{source.offset, source.offset + source.bytes};
    if (const FrameTable* frames = catalog_.frames_of(0)) stored = frames->stored(stored);
    const File file = File::open_for_writing(path_);
    file.write((stored.begin + stored.end) / 2, std::array{std::byte{0x7f}, std::byte{0x7f}});
    catalog_.files[0].identity = file.identity();
  }

  void read_one_window_at_a_time() {
    settings_.threads = settings_.depth = 1;
    settings_.slots = 2;
    settings_.chunk_bytes = MiB;
    reads.whole_reads = true;
  }

  [[nodiscard]] bool reads_directly() const { return engine_.direct == Direct::on; }
  [[nodiscard]] const Schedule& schedule() const { return schedule_; }

  ReadFaults reads;
  DeviceFaults faults;

 private:
  Devices open_devices() {
    Devices devices;
    for (unsigned i = 0; i < device_count_; ++i)
      devices.push_back(
          std::make_shared<SimulatedGpu>(DeviceInfo{.id = {DeviceKind::cuda, static_cast<int>(i)}}, faults));
    return devices;
  }

  Report run(Verify verify, Destination& destination, const Devices& devices,
             const OnProgress& on_progress = {}) {
    const auto fetcher = make_local_fetcher(std::make_unique<FileTable>(catalog_.files), engine_);
    const RunResult result =
        Pipeline(catalog_, *fetcher, devices).run(layout_, schedule_, settings_, destination, on_progress);
    Report report{.bytes_sent = result.bytes_uploaded};
    report.bytes_read = fetcher->totals().bytes;
    report.bytes_read_in_place = fetcher->totals().lent_bytes;
    std::vector<Tensor> tensors;
    for (std::uint32_t i = 0; i < layout_.outputs.size(); ++i) {
      const std::uint64_t bytes = layout_.outputs[i].bytes;
      tensors.push_back({.device = devices[schedule_.routes[i].device]->info().id,
                         .data = {std::shared_ptr<void>(),
                                  destination.keeps_outputs() ? destination.address_of(i) : nullptr},
                         .bytes = bytes,
                         .crc32 = crc_finish(result.audit.tallies[i].crc, bytes)});
      report.bytes_loaded += bytes;
    }
    const Evidence evidence{catalog_, layout_, schedule_, result.audit, tensors, devices};
    Checks checks(verify, false);
    checks.check_arrival(evidence);
    checks.check_values(evidence, {});
    checks.add_to(report);
    return report;
  }

  void write_checkpoint(Storage storage) {
    Catalog& catalog = catalog_;
    std::uint64_t end = 4001;
    const auto add = [&](const std::string& name, std::vector<std::uint64_t> shape,
                         DType dtype = DType::bf16) {
      const std::uint64_t bytes = bytes_of(dtype, element_count(shape));
      catalog.tensors.push_back({name, dtype, std::move(shape), 0, end, bytes});
      end += bytes;
    };
    add("model.embed_tokens.weight", {100, 96});
    for (const std::string layer : {"model.layers.0.", "model.layers.1.", "model.layers.2."}) {
      add(layer + "input_layernorm.weight", {96});
      for (const char* name : {"self_attn.q_proj", "self_attn.o_proj"})
        add(layer + name + ".weight", {96, 96});
      for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"})
        add(layer + name + ".weight", {48, 96});
      for (const char* name : {"mlp.gate_proj", "mlp.up_proj"}) add(layer + name + ".weight", {512, 96});
      add(layer + "mlp.down_proj.weight", {96, 512}, options_.dequantize ? DType::f8_e4m3 : DType::bf16);
      if (options_.dequantize) add(layer + "mlp.down_proj.weight_scale", {96, 64}, DType::f32);
    }
    std::vector<std::uint64_t> words(round_up(end, group_bytes) / 8);
    for (std::uint64_t& word : words) word = random_() & 0xbfbf'bfbf'bfbf'bfbf;
    const auto data = std::as_bytes(std::span(words));
    for (SourceTensor& tensor : catalog.tensors) {
      if (storage == Storage::plain) break;
      tensor.stored_crc = crc_finish(crc_extend(0, data.subspan(tensor.offset, tensor.bytes)), tensor.bytes);
    }
    const File file = File::open_for_writing(path_);
    storage == Storage::packed ? write_frames(file, data) : file.write(0, data.first(end));
    catalog.files.push_back({path_, file.identity(), 4001});
    direct_works_ = OpenFile(catalog.files[0]).direct_descriptor() >= 0;
  }

  void write_frames(const File& file, std::span<const std::byte> data) {
    constexpr std::uint64_t first_frame = 4016;
    std::vector<FrameEntry> entries;
    std::vector<std::byte> frame(frame_bytes);
    for (std::uint64_t at = 0, end = first_frame; at < data.size(); at += frame_bytes) {
      const auto part = data.subspan(at, std::min<std::uint64_t>(frame_bytes, data.size() - at));
      const auto [packing, bytes] = pack_frame(part, frame);
      entries.push_back({crc_finish(crc_extend(0, part), part.size()),
                         static_cast<std::uint16_t>(bytes / group_bytes),
                         static_cast<std::uint16_t>(packing)});
      file.write(std::exchange(end, end + bytes), std::span(frame).first(bytes));
    }
    catalog_.packed[0] = std::make_shared<FrameTable>(entries, data.size(), first_frame, path_);
  }

  std::mt19937_64 random_;
  unsigned device_count_;
  bool direct_works_ = false;
  TemporaryFolder folder_;
  std::string path_ = folder_.root / "fst-trial.safetensors";
  Options options_;
  Catalog catalog_;
  Layout layout_;
  Schedule schedule_;
  PipelineSettings settings_;
  LocalEngine engine_;
};

}  // namespace fst::test
