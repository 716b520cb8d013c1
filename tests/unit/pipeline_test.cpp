// The pipeline between a reader and a GPU that both misbehave, on seeded schedules.
#include <cerrno>
#include <thread>

#include "api/state.hpp"
#include "checkpoint/header.hpp"
#include "simulation/simulated_gpu.hpp"
#include "support/catch.hpp"
#include "support/temporary_folder.hpp"
#include "sys/fail.hpp"
#include "sys/parallel.hpp"
#include "verify/checks.hpp"

namespace fst::test {
namespace {

struct ReadFaults {
  unsigned seed = 0;
  long failed_read = 0;
  long flipped_read = 0;
  bool whole_reads = false;
  std::atomic<long> submitted = 0;
  std::atomic<long> reads = 0;
};

/// Completes reads in any order, late, short or interrupted, and scribbles on a buffer as soon as it has it.
class UnrulyReader final : public Reader {
 public:
  explicit UnrulyReader(ReadFaults& faults) : faults_(faults), random_(faults.seed) {}

  void submit(const Read& read) override {
    std::ranges::fill(read.into, std::byte{0xee});
    waiting_.push_back(read);
    ++faults_.submitted;
  }

  Completion reap() override {
    std::swap(waiting_[random_() % waiting_.size()], waiting_.back());
    const Read read = waiting_.back();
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
  std::vector<Read> waiting_;
};

/// A small Llama with one FP8 weight, at an odd offset in a temporary file.
class Trial {
 public:
  Trial(unsigned seed, const std::vector<std::pair<const char*, const char*>>& options, unsigned devices = 1)
      : random_(seed), device_count_(devices) {
    reads.seed = faults.seed = seed;
    for (const auto& [name, value] : options) plan_->options.set(name, value);
    write_checkpoint();
    plan_->checkpoint = checkpoint_;
    const Json config = parse_json(
        R"({"model_type": "llama", "hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2})",
        "config", Failure::usage);
    plan_->layout = make_layout(checkpoint_->catalog, config, {}, plan_->options);
    const ScheduleLimits limits{4096 * (1 + (random_() % 6)), 4096 * (1 + (random_() % 12)),
                                20'000 * (random_() % 4)};
    plan_->schedule = make_schedule(checkpoint_->catalog, plan_->layout, devices, limits);
    plan_->settings = {.threads = static_cast<unsigned>(1 + (random_() % 4)),
                       .depth = static_cast<unsigned>(1 + (random_() % 4)),
                       .slots = static_cast<unsigned>(1 + (random_() % 6)),
                       .chunk_bytes = 4096 * (1 + (random_() % 2)),
                       .direct = seed % 2 == 0 ? Direct::off : Direct::on,
                       .stream = plan_->options.stream,
                       .make_reader = [this](unsigned) { return std::make_unique<UnrulyReader>(reads); }};
  }
  Trial(const Trial&) = delete;

  Report run(Verify verify) {
    std::vector<std::shared_ptr<Device>> devices;
    for (unsigned i = 0; i < device_count_; ++i) {
      plan_->devices.push_back({.id = {DeviceKind::cuda, static_cast<int>(i)}});
      devices.push_back(std::make_shared<SimulatedGpu>(plan_->devices.back(), faults));
    }
    if (!direct_works_) plan_->settings.direct = Direct::off;
    const Loaded loaded =
        Pipeline(plan_->catalog(), devices, plan_->settings).run(plan_->layout, plan_->schedule, nullptr, {});
    const auto tensors = detail::make_tensors(plan_, plan_->layout, plan_->schedule, &loaded);
    const Evidence evidence{plan_->catalog(), plan_->layout, plan_->schedule, loaded, tensors, devices};
    Report report{.bytes_sent = loaded.bytes_sent};
    for (const Tensor& tensor : tensors) report.bytes_loaded += tensor.bytes;
    Arrivals arrivals;
    check_arrival(evidence, arrivals, report);
    if (verify == Verify::full) check_against_reference(evidence, report, {});
    return report;
  }

  void copy_from_mapping(bool past_cache) {
    plan_->settings.direct = Direct::off;
    plan_->settings.mapping = Mapping::always;
    plan_->settings.copies_past_cache = past_cache;
  }

  void read_one_step_at_a_time() {
    PipelineSettings& settings = plan_->settings;
    settings.threads = settings.depth = 1;
    settings.slots = 2;
    settings.chunk_bytes = MiB;
    reads.whole_reads = true;
  }

  [[nodiscard]] bool reads_directly() const { return plan_->settings.direct == Direct::on; }
  [[nodiscard]] const Schedule& schedule() const { return plan_->schedule; }

  ReadFaults reads;
  DeviceFaults faults;

 private:
  void write_checkpoint() {
    Catalog& catalog = checkpoint_->catalog;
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
      add(layer + "mlp.down_proj.weight", {96, 512},
          plan_->options.dequantize ? DType::f8_e4m3 : DType::bf16);
      if (plan_->options.dequantize) add(layer + "mlp.down_proj.weight_scale", {96, 64}, DType::f32);
    }
    std::vector<std::uint64_t> words(divide_up(end, 8));
    for (std::uint64_t& word : words) word = random_() & 0xbfbf'bfbf'bfbf'bfbf;
    const File file = File::open_for_writing(path_);
    file.write(0, std::as_bytes(std::span(words)).first(end));
    catalog.files.push_back({path_, file.identity(), 4001});
    direct_works_ = OpenFile(catalog.files[0]).direct_descriptor() >= 0;
  }

  std::mt19937_64 random_;
  unsigned device_count_;
  bool direct_works_ = false;
  TemporaryFolder folder_;
  std::string path_ = folder_.root / "fst-trial.safetensors";
  std::shared_ptr<detail::CheckpointState> checkpoint_ = std::make_shared<detail::CheckpointState>();
  std::shared_ptr<detail::PlanState> plan_ = std::make_shared<detail::PlanState>();
};

using Choice = std::vector<std::pair<const char*, const char*>>;

}  // namespace

TEST_CASE("no slot or scratch memory is reused early, whatever the order and length of reads") {
  const Choice conversion =
      GENERATE(Choice{}, Choice{{"dtype", "f32"}}, Choice{{"dequantize", "on"}}, Choice{{"quantize", "fp8"}},
               Choice{{"quantize", "int8"}, {"scale", "tensor"}});
  for (unsigned seed = 0; seed < 12; ++seed) {
    Choice options = conversion;
    if (seed % 3 > 0) options.emplace_back("tp", "4");
    if (seed % 4 == 1) options.emplace_back("stream", "on");
    if (seed % 5 == 2) options.insert(options.end(), {{"layout", "vllm"}, {"pad-rows", "on"}});
    if (seed == 7) options.emplace_back("rank", "3");
    INFO("seed " << seed << ", conversion " << (conversion.empty() ? "none" : conversion[0].second));
    const unsigned devices = seed % 3 == 2 ? 3 : 1;
    CHECK(Trial(seed, options, devices).run(Verify::full).proof == Proof::recomputed);
    if (seed != 1 && seed != 2 && seed != 7) continue;  // streamed, on three devices, and one rank
    Trial mapped(seed, options, devices);
    mapped.copy_from_mapping(seed % 2 == 1);
    CHECK(mapped.run(Verify::full).proof == Proof::recomputed);
    CHECK(mapped.reads.reads == 0);
  }
}

TEST_CASE("the disk gets its next read before the last one is dealt with, and the page cache after") {
  Trial trial(GENERATE(0, 1), {});
  trial.read_one_step_at_a_time();
  trial.faults.failed_upload = 1;
  message_of(Failure::system, [&] { trial.run(Verify::fast); });
  CHECK(trial.reads.submitted == (trial.reads_directly() ? 2 : 1));
}

TEST_CASE("a round's scales wait until the weights before them no longer need their memory") {
  unsigned later_rounds = 0;
  for (unsigned seed = 0; seed < 8; ++seed) {
    const Trial trial(seed, {{"dequantize", "on"}});
    const Schedule& schedule = trial.schedule();
    const auto reads_scales = [&](const Window& window) {
      return schedule.scratch_copy(schedule.sources_of(window)[0]) != nullptr;
    };
    for (std::uint32_t i = 1, turn = 0; i < schedule.windows.size(); ++i) {
      if (reads_scales(schedule.windows[i]) != reads_scales(schedule.windows[i - 1])) turn = i;
      CHECK(schedule.windows[i].after == turn);
    }
    later_rounds += schedule.round_ends.size() - 1;
  }
  CHECK(later_rounds > 0);
}

TEST_CASE("every thread that waits on an iterator gets a tensor, however small the budget") {
  constexpr unsigned count = 8;
  constexpr std::string_view names = "abcdefgh";
  constexpr std::uint64_t shape[] = {MiB};
  std::vector<HeaderEntry> entries(count);
  for (unsigned i = 0; i < count; ++i) entries[i] = {names.substr(i, 1), DType::u8, shape};
  const std::string contents = encode_header(entries, {}, 8).append(count * MiB, 'x');
  const TemporaryFolder folder;
  const std::string path = folder.root / "model.safetensors";
  File::open_for_writing(path).write(0, std::as_bytes(std::span(contents)));
  const Options options{.device = "cpu", .io = Io::pread};
  TensorStream stream = Plan(Checkpoint({path}, options), options).iterate(1);
  std::atomic<unsigned> served = 0;
  parallel_for(count, count, [&](std::size_t, const std::stop_token&) { served += stream.next() ? 1 : 0; });
  CHECK(served == count);
}

TEST_CASE("a device is sent only the bytes that its ranks keep") {
  const Report report = Trial(1, {{"tp", "4"}, {"exclude", "*embed*"}}, 4).run(Verify::full);
  CHECK(report.bytes_sent == report.bytes_loaded);
}

TEST_CASE("a bit flipped on the bus fails verification, by tensor, file and offset") {
  const Choice options = GENERATE(Choice{}, Choice{{"tp", "2"}}, Choice{{"dtype", "f16"}},
                                  Choice{{"stream", "on"}}, Choice{{"quantize", "fp8"}, {"scale", "tensor"}});
  for (unsigned seed = 1; seed < 6; ++seed) {
    Trial trial(seed, options);
    if (seed > 3) trial.copy_from_mapping(seed == 4);
    trial.faults.flipped_upload = 5L * seed;
    const std::string message = message_of(Failure::integrity, [&] { trial.run(Verify::fast); });
    for (const char* part : {"tensor 'model.", "fst-trial", "at offset"}) CHECK(contains(message, part));
  }
}

TEST_CASE("a kernel that writes a wrong byte is caught: in a copy by fast, in a conversion by full") {
  Trial copy(2, {{"tp", "2"}});
  copy.faults.flipped_kernel = 3;
  CHECK(contains(message_of(Failure::integrity, [&] { copy.run(Verify::fast); }), "first at its byte"));
  Trial cast(2, {{"dtype", "f16"}});
  cast.faults.flipped_kernel = 3;
  CHECK(contains(message_of(Failure::integrity, [&] { cast.run(Verify::full); }), "second reading"));
}

TEST_CASE("a read that gives a wrong byte is caught by the second reading") {
  Trial trial(4, {});
  trial.reads.flipped_read = 9;
  CHECK(contains(message_of(Failure::integrity, [&] { trial.run(Verify::full); }), "second reading"));
}

TEST_CASE("a failed read, copy or allocation ends the load, with waiting threads too") {
  for (unsigned seed = 1; seed < 13; ++seed) {
    Trial trial(seed, {{"quantize", "fp8"}, {"scale", seed % 2 == 0 ? "tensor" : "channel"}});
    if (seed % 3 == 0) trial.reads.failed_read = 2L * seed;
    if (seed % 3 == 1) trial.faults.failed_upload = 2L * seed;
    if (seed % 3 == 2) trial.faults.failed_allocation = 1 + (seed % 2);
    CHECK(contains(message_of(Failure::system, [&] { trial.run(Verify::fast); }),
                   seed % 3 == 0 ? "cannot read" : "simulated"));
  }
}

TEST_CASE("what won't fit is refused before anything is read") {
  Trial trial(1, {});
  trial.faults.free_bytes = 1000;
  CHECK(contains(message_of(Failure::system, [&] { trial.run(Verify::fast); }), "(1000 bytes) are free"));
  CHECK(trial.reads.reads == 0);
}

}  // namespace fst::test
