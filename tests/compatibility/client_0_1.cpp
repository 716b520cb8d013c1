// A program written for release 0.1. It uses every function, class and struct member of that release's
// headers. It is frozen: if it stops compiling or passing, mend the library and not this file.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fst/dtype.hpp>
#include <fst/error.hpp>
#include <fst/fst.hpp>
#include <fst/options.hpp>
#include <fst/report.hpp>
#include <fst/system.hpp>
#include <fst/tensor.hpp>
#include <fstream>
#include <iostream>
#include <set>

namespace {

int failures = 0;

void expect(bool is_true, const char* condition, int line) {
  if (is_true) return;
  std::cerr << "line " << line << ": " << condition << '\n';
  ++failures;
}
#define EXPECT(...) expect(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __LINE__)

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

template <class Work>
bool fails_with(fst::Failure failure, const Work& work) {
  try {
    work();
  } catch (const fst::Error& error) {
    return error.failure() == failure && std::strlen(error.what()) > 0;
  }
  return false;
}

template <class... Enum>
std::string names_of(Enum... values) {
  return ((std::string(fst::name_of(values)) + " ") + ...);
}

constexpr const char* weight_name = "model.layers.0.mlp.up_proj.weight";
constexpr std::array<float, 8> weight = {1, -2, 3, 4, 5, 6.5, 7, 8};
constexpr std::uint32_t crc_of_digits = 0xcbf43926;  // CRC-32's published check value, for "123456789"

bool holds(const fst::Tensor& tensor, std::span<const float> values) {
  return std::ranges::equal(std::span(tensor.data.get(), tensor.bytes), std::as_bytes(values));
}

void write_checkpoint() {
  const std::string header = std::string("{\"") + weight_name +
                             R"(":{"dtype":"F32","shape":[4,2],"data_offsets":[0,32]},)"
                             R"("digits":{"dtype":"U8","shape":[9],"data_offsets":[32,41]}})";
  const std::uint64_t length = header.size();
  std::ofstream file("model.safetensors", std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof length) << header;
  file.write(reinterpret_cast<const char*>(weight.data()), sizeof weight) << "123456789";
}

fst::Options on_cpu() {
  fst::Options options;
  options.device = "cpu";
  return options;
}

void use_names() {
  using enum fst::DType;
  EXPECT(
      names_of(f4, f6_e2m3, f6_e3m2, boolean, u8, i8, f8_e5m2, f8_e4m3, f8_e8m0, f8_e4m3fnuz, f8_e5m2fnuz) ==
      "F4 F6_E2M3 F6_E3M2 BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ ");
  EXPECT(names_of(i16, u16, f16, bf16, i32, u32, f32, c64, f64, i64, u64) ==
         "I16 U16 F16 BF16 I32 U32 F32 C64 F64 I64 U64 ");
  static_assert(fst::bits_of(f4) == 4 && fst::bits_of(bf16) == 16 && fst::bits_of(c64) == 64);
  EXPECT(fst::dtype_named("BF16") == bf16 && !fst::dtype_named("bf16"));
  EXPECT(names_of(fst::Io::automatic, fst::Io::uring, fst::Io::pread, fst::Io::mmap, fst::Io::gds) ==
         "auto uring pread mmap gds ");
  EXPECT(names_of(fst::Direct::automatic, fst::Direct::on, fst::Direct::off) == "auto on off ");
  EXPECT(names_of(fst::Verify::fast, fst::Verify::full, fst::Verify::off) == "fast full off ");
  EXPECT(names_of(fst::Naming::hf, fst::Naming::vllm, fst::Scale::channel, fst::Scale::tensor) ==
         "hf vllm channel tensor ");
  EXPECT(names_of(fst::Fp8::keep, fst::Fp8::fnuz, fst::Fp8::automatic) == "keep fnuz auto ");
  EXPECT(names_of(fst::Proof::none, fst::Proof::checksummed, fst::Proof::verified, fst::Proof::recomputed) ==
         "none checksummed verified recomputed ");
  EXPECT(names_of(fst::DeviceKind::cpu, fst::DeviceKind::cuda, fst::DeviceKind::rocm) == "cpu cuda rocm ");
  EXPECT(fst::name_of(fst::DeviceId{fst::DeviceKind::rocm, 3}) == "rocm:3");
}

void use_errors() {
  using enum fst::Failure;
  int code = 0;
  for (const fst::Failure failure : {system, usage, checkpoint, integrity, unavailable, too_slow}) {
    const fst::Error error(failure, "text");
    const std::runtime_error& base = error;
    EXPECT(error.exit_code() == ++code && error.failure() == failure && has(base.what(), "text"));
  }
  EXPECT(fails_with(checkpoint, [] { fst::load({"./absent.safetensors"}); }));
  EXPECT(fails_with(usage, [] { fst::Options().set("no-such-option", "1"); }));
}

void use_options() {
  // Each option as text, in the order of the members that it sets.
  const std::vector<std::pair<std::string_view, std::string_view>> settings = {
      {"device", "cpu"},
      {"io", "pread"},
      {"direct", "off"},
      {"threads", "2"},
      {"chunk-size", "2MiB"},
      {"queue-depth", "3"},
      {"include", "a*"},
      {"exclude", "b*"},
      {"variant", "fp16"},
      {"allow-trailing-bytes", "true"},
      {"verify", "full"},
      {"write-manifest", "new"},
      {"check", "old"},
      {"sha256", "true"},
      {"check-finite", "true"},
      {"stream", "true"},
      {"min-gbps", "1.5"},
      {"tp", "4"},
      {"rank", "1"},
      {"ep", "true"},
      {"rules", "mine"},
      {"layout", "vllm"},
      {"pad-rows", "true"},
      {"save", "out"},
      {"force", "true"},
      {"dtype", "f16"},
      {"fp8", "fnuz"},
      {"dequantize", "true"},
      {"quantize", "int8"},
      {"scale", "tensor"}};
  fst::Options set;
  fst::Options applied;
  for (const auto& [name, value] : settings) {
    set.set(name, value);
    const std::span<const fst::OptionInfo> table = fst::option_table();
    const auto info = std::ranges::find(table, name, &fst::OptionInfo::name);
    EXPECT(info != table.end());
    if (info == table.end()) continue;
    info->apply(applied, value);
    EXPECT(info->value_name.empty() == (value == "true") && !info->group.empty() && !info->help.empty());
    EXPECT(info->repeatable == (name == "include" || name == "exclude"));
  }
  const fst::Options in_order{"cpu",
                              fst::Io::pread,
                              fst::Direct::off,
                              2,
                              2 << 20,
                              3,
                              {"a*"},
                              {"b*"},
                              "fp16",
                              true,
                              fst::Verify::full,
                              "new",
                              "old",
                              true,
                              true,
                              true,
                              1.5,
                              4,
                              1,
                              true,
                              "mine",
                              fst::Naming::vllm,
                              true,
                              "out",
                              true,
                              fst::DType::f16,
                              fst::Fp8::fnuz,
                              true,
                              fst::DType::i8,
                              fst::Scale::tensor};
  for (const fst::Options& o : {set, applied, in_order}) {
    EXPECT(o.device == "cpu" && o.io == fst::Io::pread && o.direct == fst::Direct::off);
    EXPECT(o.threads == 2 && o.chunk_size == 2 << 20 && o.queue_depth == 3);
    EXPECT(o.include.at(0) == "a*" && o.exclude.at(0) == "b*" && o.variant == "fp16" &&
           o.allow_trailing_bytes);
    EXPECT(o.verify == fst::Verify::full && o.write_manifest == "new" && o.check == "old" && o.sha256);
    EXPECT(o.check_finite && o.stream && o.min_gbps == 1.5);
    EXPECT(o.tp == 4 && o.rank == 1U && o.ep && o.rules == "mine" && o.layout == fst::Naming::vllm);
    EXPECT(o.pad_rows && o.save == "out" && o.force);
    EXPECT(o.dtype == fst::DType::f16 && o.fp8 == fst::Fp8::fnuz && o.dequantize);
    EXPECT(o.quantize == fst::DType::i8 && o.scale == fst::Scale::tensor);
  }
}

void use_system() {
  EXPECT(!fst::version().empty());
  const fst::SystemInfo info = fst::describe_system();
  EXPECT(info.cpus > 0);
  const auto host = std::ranges::find(info.backends, fst::DeviceKind::cpu, &fst::BackendInfo::kind);
  EXPECT(host != info.backends.end() && host->unavailable.empty());
  const fst::DeviceInfo& cpu = host->devices.at(0);
  EXPECT(cpu.id == fst::DeviceId{} && !cpu.name.empty() && cpu.architecture.empty());
  EXPECT(cpu.pci_address.empty() && cpu.total_bytes > 0);
  const auto pread = std::ranges::find(info.engines, fst::Io::pread, &fst::EngineInfo::io);
  EXPECT(pread != info.engines.end() && pread->unavailable.empty());
  EXPECT(has(fst::to_json(info), "\"pread\"") && has(fst::to_text(info), pread->detail));
  EXPECT(has(fst::to_text(info, true), "\x1b["));
}

void use_report(const fst::Model& model) {
  const fst::Report& report = model.report();
  EXPECT(!report.dry_run && !report.streamed && has(report.checkpoint, "model.safetensors"));
  EXPECT(report.files == 1 && report.checkpoint_bytes == 41 && report.tp == 1 && report.ranks.size() == 1);
  const fst::RankReport& rank = report.ranks.at(0);
  EXPECT(rank.rank == 0 && rank.device == fst::DeviceId{} && !rank.device_name.empty() && rank.tensors == 2);
  EXPECT(rank.bytes_loaded == 41 && rank.memory_bytes >= 41 && rank.seconds > 0);
  EXPECT(report.io == fst::Io::pread && report.direct == fst::Direct::off && !report.gds_native);
  EXPECT(report.threads > 0 && report.chunk_size > 0 && report.queue_depth > 0);
  EXPECT(report.bytes_read == 41 && report.bytes_read_direct == 0 && report.bytes_read_mapped == 0);
  EXPECT(report.bytes_sent == 0 && report.bytes_loaded == 41 && report.unmatched_bytes == 0);
  EXPECT(report.staging_host_bytes < 1 << 30 && report.staging_device_bytes < 1 << 30);
  EXPECT(report.setup_seconds >= 0 && report.plan_seconds <= report.load_seconds);
  EXPECT(report.load_seconds <= report.total_seconds && report.gb_per_s() > 0);
  EXPECT(report.verify == fst::Verify::full && report.proof == fst::Proof::recomputed &&
         !report.quantization);
  EXPECT(report.checks.size() == 1 && has(report.checks.at(0), "manifest.json"));
  EXPECT(report.notes.size() == 1 && has(report.notes.at(0), "--pad-rows"));
  EXPECT(report.warnings.size() == 1 && has(report.warnings.at(0), "'absent'"));
  EXPECT(has(fst::to_json(report), "\"bytes_loaded\": 41") && !has(fst::to_json(report), "cbf43926"));
  EXPECT(has(fst::to_json(report, model.tensors()), "cbf43926") &&
         has(fst::to_text(model.tensors()), "cbf43926"));
  EXPECT(has(fst::to_text(report), "41 B") && has(fst::to_text(report, true), "\x1b["));

  // A program may edit a report, or make its own, and then print it.
  fst::Report edited = report;
  edited.notes.emplace_back("a note of my own");
  EXPECT(has(fst::to_json(edited), "a note of my own") && has(fst::to_text(edited), "a note of my own"));
}

void use_load() {
  fst::Options options = on_cpu();
  options.io = fst::Io::pread;
  options.direct = fst::Direct::off;
  options.verify = fst::Verify::full;
  options.write_manifest = "manifest.json";
  options.exclude = {"absent"};
  options.pad_rows = true;
  std::ofstream("config.json") << R"({"model_type": "llama", "num_attention_heads": 2})";
  std::optional<fst::Model> model = fst::load({"model.safetensors"}, options);
  use_report(*model);
  EXPECT(model->tensors().size() == 2 && model->find("absent") == nullptr &&
         model->find("digits", 0) != nullptr);
  EXPECT(fails_with(fst::Failure::usage, [&] { (void)model->at("absent"); }));
  EXPECT(holds(model->at(weight_name), weight));

  const fst::Tensor kept = model->at("digits");
  model.reset();
  EXPECT(kept.name == "digits" && kept.dtype == fst::DType::u8 && kept.shape.size() == 1 &&
         kept.shape[0] == 9);
  EXPECT(kept.rank == 0 && kept.device.kind == fst::DeviceKind::cpu && kept.device.index == 0);
  EXPECT(kept.bytes == 9 && kept.row_stride == 0 && kept.crc32 == crc_of_digits);
  const std::shared_ptr<std::byte>& data = kept.data;
  EXPECT(reinterpret_cast<std::uintptr_t>(data.get()) % 256 == 0 &&
         std::memcmp(data.get(), "123456789", 9) == 0);
}

void use_plans() {
  const fst::Checkpoint checkpoint({"model.safetensors"});
  EXPECT(checkpoint.files().size() == 1 && has(checkpoint.files().at(0), "model.safetensors"));
  fst::Options options = on_cpu();
  options.tp = 2;
  const fst::Plan split(fst::Checkpoint({"model.safetensors"}, options), options);
  EXPECT(split.report().dry_run && !split.report().gb_per_s());
  EXPECT(split.tensors().size() == 4 && split.tensors().at(0).data == nullptr);
  EXPECT(holds(split.load().at(weight_name, 1), std::span(weight).last(4)));

  options = on_cpu();
  options.quantize = fst::DType::i8;
  const fst::QuantizationReport quantized =
      fst::Plan(checkpoint, options).load().report().quantization.value();
  EXPECT(quantized.tensors == 1 && quantized.bytes_saved == 8 && quantized.worst_tensor == weight_name);
  EXPECT(quantized.worst_relative_error > 0 && quantized.worst_relative_error < 0.01);

  fst::TensorStream stream = fst::Plan(checkpoint, on_cpu()).iterate(1 << 20);
  std::set<std::string> names{std::string(stream.next().value().name)};
  while (const std::optional<fst::Tensor> tensor = stream.next([](const fst::Progress&) {}))
    names.emplace(tensor->name);
  EXPECT(names == std::set<std::string>{"digits", weight_name} && stream.report().bytes_loaded == 41);
}

void use_progress() {
  // A terabyte that takes no space, and can't be read before the first call.
  const std::string header =
      R"({"a":{"dtype":"U8","shape":[1000000000000],"data_offsets":[0,1000000000000]}})";
  const std::uint64_t length = header.size();
  std::ofstream("long.safetensors").write(reinterpret_cast<const char*>(&length), sizeof length) << header;
  std::filesystem::resize_file("long.safetensors", sizeof length + length + 1'000'000'000'000);

  struct Cancelled : std::exception {};
  const fst::OnProgress cancel = [](const fst::Progress& progress) {
    EXPECT(progress.stage == "loading" && progress.done_bytes < progress.total_bytes);
    throw Cancelled();
  };
  fst::Options options = on_cpu();
  options.stream = true;
  options.chunk_size = 16 << 20;
  int cancellations = 0;
  for (const bool planned : {false, true}) {
    try {
      const std::vector<std::string> paths = {"long.safetensors"};
      planned ? fst::Plan(fst::Checkpoint(paths), options).load(cancel) : fst::load(paths, options, cancel);
    } catch (const Cancelled&) {
      ++cancellations;
    }
  }
  EXPECT(cancellations == 2);
}

}  // namespace

int main() {
  std::string folder = std::filesystem::temp_directory_path() / "fst-client-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr || chdir(folder.c_str()) != 0) return 2;
  write_checkpoint();
  for (const auto use : {use_names, use_errors, use_options, use_system, use_load, use_plans, use_progress}) {
    try {
      use();
    } catch (const std::exception& error) {
      expect(false, error.what(), __LINE__);
    }
  }
  std::filesystem::remove_all(folder);
  return failures == 0 ? 0 : 1;
}
