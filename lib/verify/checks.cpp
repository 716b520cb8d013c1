#include "verify/checks.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/listing.hpp"
#include "ops/crc.hpp"
#include "schedule/geometry.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"
#include "verify/reference.hpp"

namespace fst {
namespace {

constexpr std::size_t findings_shown = 10;
constexpr std::string_view hardware_advice =
    "Load it again; if this recurs, suspect the machine's memory, the PCIe link or the GPU.";

std::string as_lines(const std::vector<std::string>& findings) {
  return list_lines(findings, findings_shown) + "\n";
}

void check_steps(const Evidence& evidence) {
  std::vector<std::string> findings;
  for (const std::uint32_t index : evidence.loaded.damaged_steps) {
    const Window& window = evidence.schedule.windows[index];
    std::vector<std::string> names;
    for (const std::uint32_t source : evidence.schedule.sources_of(window))
      names.push_back(quote(evidence.catalog.tensors[source].name));
    findings.push_back(fmt::format("tensor {}, from {} at offset {} to {}", join(names, " or ", 3),
                                   printable(evidence.catalog.files[window.file].path), window.begin,
                                   window.end));
  }
  if (findings.empty()) return;
  fail(Failure::integrity, "checksum mismatch: what arrived on the device is not what was read, in{}{}",
       as_lines(findings), hardware_advice);
}

void check_copies(const Evidence& evidence) {
  std::vector<std::uint32_t> wrong;
  for (std::uint32_t i = 0; i < evidence.layout.outputs.size(); ++i) {
    if (evidence.schedule.routes[i].copied &&
        evidence.loaded.tallies[i].crc != evidence.loaded.expected_by_output[i])
      wrong.push_back(i);
  }
  if (wrong.empty()) return;
  const auto shown = std::span(wrong).first(std::min(wrong.size(), findings_shown));
  const auto located =
      recompute(evidence.catalog, evidence.layout, evidence.tensors, shown, evidence.devices, {});
  std::vector<std::string> findings(wrong.size());
  for (std::size_t i = 0; i < shown.size(); ++i) {
    const auto found = std::ranges::find(located, shown[i], &Difference::output);
    findings[i] =
        describe(evidence.catalog, evidence.layout, found != located.end() ? *found : Difference{shown[i]});
  }
  fail(Failure::integrity, "checksum mismatch: what is on the device is not what was read, in{}{}",
       as_lines(findings), hardware_advice);
}

void check_stored(const Evidence& evidence, Arrivals& so_far) {
  std::vector<std::string> findings;
  so_far.stored_crc_seen.resize(evidence.catalog.tensors.size());
  for (const std::uint32_t index : evidence.schedule.sources) {
    const SourceTensor& source = evidence.catalog.tensors[index];
    if (!source.stored_crc) continue;
    const auto copy = whole_copy_of(evidence.layout, evidence.schedule, source, index);
    const bool checkable = copy || evidence.loaded.read_on_host;
    if (!so_far.stored_crc_seen[index])
      ++(checkable ? so_far.stored_crcs_matched : so_far.stored_crcs_unchecked);
    so_far.stored_crc_seen[index] = true;
    if (!checkable) continue;
    const std::uint32_t crc = crc_finish(
        copy ? evidence.loaded.tallies[*copy].crc : evidence.loaded.read_by_source[index], source.bytes);
    if (crc == *source.stored_crc) continue;
    findings.push_back(fmt::format("tensor {}, from {} at offset {}: {:08x}, saved as {:08x}",
                                   quote(source.name), printable(evidence.catalog.files[source.file].path),
                                   source.offset, crc, *source.stored_crc));
  }
  if (!findings.empty()) {
    fail(Failure::integrity,
         "checksum mismatch: the files have changed since they were saved, in{}Copy or save them again.",
         as_lines(findings));
  }
}

/// Puts the line in place of the one that an earlier batch left.
void state_count(std::vector<std::string>& lines, std::uint64_t stored_crcs, std::string_view ending) {
  if (stored_crcs == 0) return;
  std::erase_if(lines, [&](const std::string& line) { return line.ends_with(ending); });
  lines.push_back(format_count(stored_crcs, "stored checksum").append(ending));
}

void note_quantization(const Evidence& evidence, Report& report) {
  if (!report.quantization) return;
  QuantizationReport& summary = *report.quantization;
  for (std::size_t i = 0; i < evidence.tensors.size(); ++i) {
    const Tally& tally = evidence.loaded.tallies[i];
    const double error = tally.squared_norm > 0 ? std::sqrt(tally.squared_error / tally.squared_norm) : 0;
    if (error <= summary.worst_relative_error) continue;
    summary.worst_relative_error = error;
    summary.worst_tensor = evidence.tensors[i].name;
  }
}

}  // namespace

void check_arrival(const Evidence& evidence, Arrivals& so_far, Report& report) {
  check_steps(evidence);
  if (evidence.loaded.read_on_host) check_copies(evidence);
  check_stored(evidence, so_far);
  state_count(report.checks, so_far.stored_crcs_matched, " matched");
  state_count(report.warnings, so_far.stored_crcs_unchecked,
              " could not be checked: GDS converts bytes that the host never sees.");
  if (report.proof != Proof::checksummed)  // or an earlier batch has settled it
    report.proof = evidence.loaded.had_one_copy ? Proof::checksummed : Proof::verified;
}

void check_against_reference(const Evidence& evidence, Report& report, const OnProgress& on_progress) {
  std::vector<std::uint32_t> all(evidence.tensors.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<std::string> findings;
  for (const Difference& difference :
       recompute(evidence.catalog, evidence.layout, evidence.tensors, all, evidence.devices, on_progress)) {
    findings.push_back(describe(evidence.catalog, evidence.layout, difference));
  }
  if (!findings.empty()) {
    fail(Failure::integrity,
         "mismatch: what was loaded is not what a second reading on the CPU gives, in{}Load it again; if "
         "this recurs, suspect the disk or the machine's memory, and if it is always the same byte, report a "
         "bug in fst.",
         as_lines(findings));
  }
  report.proof = Proof::recomputed;
}

void check_values(const Evidence& evidence, bool must_be_finite, Report& report) {
  constexpr std::uint64_t suspicious_zero_bytes = MiB;
  std::vector<std::string> zeroed;
  std::vector<std::string> overflowed;
  std::vector<std::string> nonfinite;
  std::uint64_t overflows = 0;
  for (std::size_t i = 0; i < evidence.tensors.size(); ++i) {
    const Output& output = evidence.layout.outputs[i];
    const Tally& tally = evidence.loaded.tallies[i];
    // The linear part of a CRC is 0 for zeros, so this costs nothing.
    if (evidence.tensors[i].crc32 && tally.crc == 0 && output.bytes >= suspicious_zero_bytes &&
        output.rect_count > 0) {
      zeroed.push_back(label_of(evidence.layout, output.name, output.rank));
    }
    if (tally.overflows > 0)
      overflowed.push_back(
          fmt::format("{} ({})", label_of(evidence.layout, output.name, output.rank), tally.overflows));
    overflows += tally.overflows;
    if (tally.nans + tally.infinities == 0) continue;
    const SourceTensor& source = evidence.catalog.tensors[evidence.layout.rects[output.first_rect].source];
    nonfinite.push_back(fmt::format(
        "tensor {}, from {}: {} NaN, {} infinite", label_of(evidence.layout, output.name, output.rank),
        printable(evidence.catalog.files[source.file].path), tally.nans, tally.infinities));
  }
  if (!nonfinite.empty()) {
    fail(Failure::integrity, "values that are not finite, in{}{}", as_lines(nonfinite),
         overflows > 0
             ? "The conversion overflowed: choose a --dtype with more range."
             : "Download or export the checkpoint again, or --exclude tensors that are meant to hold them.");
  }
  if (must_be_finite) report.checks.emplace_back("no NaN or infinity");
  if (!zeroed.empty()) {
    report.warnings.push_back(
        fmt::format("All zero, as after an interrupted download: {}. Compare with --sha256 or --check.",
                    join(zeroed, ", ", findings_shown)));
  }
  if (overflows > 0) {
    report.warnings.push_back(
        fmt::format("{} overflowed to infinity, in {}. A --dtype with more range avoids it.",
                    format_count(overflows, "finite value"), join(overflowed, ", ", findings_shown)));
  }
  note_quantization(evidence, report);
}

}  // namespace fst
