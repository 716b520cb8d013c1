// From figures to sentences.
#include <fmt/core.h>

#include <algorithm>

#include "bench/bench.hpp"
#include "bench/page_cache.hpp"
#include "bench/table.hpp"
#include "sys/text.hpp"

namespace fst::bench {
namespace {

constexpr double near_the_ceiling = 0.75;

/// A sentence to follow another, or nothing.
std::string explain_packing(const Case& best, const Subject& subject) {
  constexpr double worthwhile = 1.05;
  if (subject.packing && subject.packing->is_packed) {
    return fmt::format(" The files are packed, so it moves {} of the bytes that plain ones would take.",
                       format_share(subject.packing->ratio));
  }
  if (!best.packed_seconds) return {};
  if (*best.packed_speedup() < worthwhile) return " Packing would gain nothing here, by an estimate.";
  return fmt::format(
      " {} with fst-load --save DIR --pack would load {:.1f} times as fast, by an estimate.",
      subject.synthetic.empty() ? "A copy saved" : "A trained model of this kind that is saved",
      *best.packed_speedup());
}

Finding explain(const Case& best, const Subject& subject, const Machine& machine) {
  std::string kind = best.asked == Cache::cold ? "Cold loads" : "Warm loads";
  if (best.cache != best.asked) kind = fmt::format("Loads meant to be {}", name_of(best.asked));
  Finding finding;
  finding.flags = trim(fmt::format("--tp {} {}", best.options.tp, tuning_flags(best.options)));
  finding.detail = fmt::format("The best takes {} at {} GB/s", format_seconds(best.seconds()),
                               format_rate(best.gb_per_s()));
  if (!best.limit) {
    finding.headline = kind + " have no measured ceiling";
    finding.detail += ".";
    return finding;
  }
  const auto resource = static_cast<std::size_t>(best.limit->resource);
  const std::string_view limiter = std::array{"storage", "the page cache", "the bus"}.at(resource);
  finding.detail += fmt::format(", {} of what {} allows. ", format_share(*best.share()), limiter);

  constexpr double brief_seconds = 0.1;
  constexpr double busy_share = 0.75;
  const unsigned cpus = cpus_of(best, machine);
  const double busy = best.cpu_seconds() / best.seconds();
  if (*best.share() >= near_the_ceiling) {
    finding.headline = fmt::format("{} are limited by {}", kind, limiter);
    finding.detail +=
        std::array{"Only faster storage, fewer bytes, or keeping the model cached would gain much.",
                   "Only more CPUs or faster memory would gain much.",
                   "Only a faster link, one for each rank, or fewer bytes would gain much."}
            .at(resource);
  } else if (best.seconds() < brief_seconds) {
    finding.headline = kind + " are too brief to reach a ceiling";
    finding.detail += "Fixed costs weigh on a load this short: try a larger checkpoint.";
  } else if (busy >= busy_share * cpus) {
    finding.headline = kind + " are limited by the CPUs";
    finding.detail += fmt::format("It keeps {:.1f} of {} busy.", busy, format_count(cpus, "CPU"));
  } else {
    finding.headline = fmt::format("{} fall short of {}", kind, limiter);
    const bool waits_for_mount = subject.streams && best.limit->resource == Resource::storage;
    finding.detail += fmt::format("It keeps {:.1f} of {} busy: {}.", busy, format_count(cpus, "CPU"),
                                  waits_for_mount ? "raise the mount's read_ahead_kb, or load from its URL"
                                                  : "sweep --threads, --queue-depth and --chunk-size");
  }
  constexpr double clearly_slower = 0.9;
  if (best.speedup().value_or(1) < clearly_slower) {
    finding.detail += fmt::format(" Try --io mmap, which took {}.", format_seconds(*best.mmap_seconds));
  }
  return finding;
}

void warn_of_rereading(Results& results) {
  constexpr double wasteful_ratio = 1.5;
  const auto ratio = [&](const Case& one) {
    if (!one.ran() || one.processes == 1) return 0.0;
    return static_cast<double>(one.middle_run().bytes_from_disk) /
           static_cast<double>(results.subjects[one.subject].bytes * one.hosts());
  };
  const Case& worst = *std::ranges::max_element(results.cases, {}, ratio);
  if (ratio(worst) < wasteful_ratio) return;
  results.warn(fmt::format(
      "In '{}' the processes read the checkpoint {:.1f} times from the disk. They read it once with "
      "--share auto and --direct auto, or from shards written by fst-load --tp {} --save.",
      worst.name, ratio(worst), worst.options.tp));
}

void add_warnings(Results& results) {
  constexpr double wide_range = 1.5;
  constexpr double noticeable_seconds = 0.02;
  constexpr double above_the_ceiling = 1.1;
  std::vector<std::string> unsteady;
  for (const Case& one : results.cases) {
    if (!one.ran()) continue;
    if (one.cache != one.asked) results.warn(std::string(explain_cache(one.cache)));
    if (!one.verified) results.warn("Nothing was verified (--verify off).");
    if (one.setup.gds_native == false) {
      results.warn(
          "--io gds ran in compatibility mode, through host memory, which is not GPUDirect Storage.");
    }
    if (one.share() > above_the_ceiling) {
      results.warn(fmt::format(
          "A case beat the {} ceiling, so its speed varies or a cache below the kernel's serves it.",
          name_of(one.limit->resource)));
    }
    const auto [fastest, slowest] = std::ranges::minmax(one.samples());
    if (slowest > std::max(fastest * wide_range, fastest + noticeable_seconds))
      unsteady.push_back(quote(one.name));
    std::vector<std::string> slow;
    for (const std::size_t i : one.stragglers()) {
      const RankPlace& rank = one.setup.ranks[i];
      slow.push_back(fmt::format("rank {} ({}, {}) takes {}", rank.rank, rank.host, rank.device,
                                 format_seconds(one.rank_seconds(i))));
    }
    if (!slow.empty()) results.warn(fmt::format("Stragglers in '{}': {}.", one.name, join(slow, ", ", 8)));
  }
  if (!unsteady.empty()) {
    results.warn(fmt::format("Runs of {} differ by more than half. Stop other work, or raise --runs.",
                             join(unsteady, ", ", 3)));
  }
  const Machine& machine = results.machine;
  const auto neighbours = std::ranges::count(machine.processes, machine.processes[0].host, &Process::host);
  if (machine.processes.size() > 1 && machine.processes[0].cpus * neighbours * 2 <= machine.cpus) {
    results.warn(
        fmt::format("Each process may use only {} of its host's {} CPUs. If the launcher bound it, give "
                    "mpirun --bind-to none, or srun --cpus-per-task.",
                    machine.processes[0].cpus, machine.cpus));
  }
}

}  // namespace

void judge(Results& results) {
  add_warnings(results);
  warn_of_rereading(results);
  // The largest checkpoint says most about the machine.
  const auto largest = std::ranges::max_element(results.subjects, {}, &Subject::bytes);
  for (const Cache cache : {Cache::cold, Cache::warm}) {
    const Case* best = nullptr;
    for (const Case& one : results.cases) {
      if (!one.ran() || one.asked != cache || &results.subjects[one.subject] != &*largest) continue;
      if (best == nullptr || one.seconds() < best->seconds()) best = &one;
    }
    if (best == nullptr) continue;
    results.verdict.push_back(explain(*best, *largest, results.machine));
    results.verdict.back().detail += explain_packing(*best, *largest);
    results.verdict.back().best = best - results.cases.data();
  }
}

}  // namespace fst::bench
