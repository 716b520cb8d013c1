#include <algorithm>
#include <cmath>

#include "backends/host/host_backend.hpp"
#include "bench/bench.hpp"
#include "bench/blueprint.hpp"
#include "bench/gate.hpp"
#include "bench/load.hpp"
#include "plan/layout.hpp"
#include "support/catch.hpp"

namespace fst::bench {
namespace {

constexpr std::uint64_t gigabyte = 1'000'000'000;

bool about(double value, double wanted) { return std::abs(value - wanted) < 1e-9; }

/// 10 GB on one GPU, from storage of 2 GB/s or a page cache of 100, over a bus of 50.
Results one_case(Cache cache, double seconds, unsigned processes = 1) {
  Results results{.machine = {.cpus = 16, .processes = std::vector<Process>(processes, {"a", 16})}};
  results.subjects.push_back({.bytes = 10 * gigabyte,
                              .ceilings = {{Resource::storage, processes, 0, 2.0},
                                           {Resource::page_cache, processes, 0, 100.0},
                                           {Resource::bus, processes, 1, 50.0}}});
  Case& one = results.cases.emplace_back(Case{.name = "case", .asked = cache, .cache = cache});
  one.options.tp = one.processes = processes;
  one.verified = true;
  one.setup = {.devices = 1, .bytes_loaded = 10 * gigabyte};
  for (unsigned rank = 0; rank < processes; ++rank) one.setup.ranks.push_back({rank, "a", "cuda:0"});
  one.runs.push_back({.seconds = seconds,
                      .rank_seconds = std::vector(processes, seconds),
                      .bytes_read = 10 * gigabyte,
                      .bytes_read_direct = cache == Cache::cold ? 10 * gigabyte : 0,
                      .bytes_sent = 10 * gigabyte});
  return results;
}

Case& with_limit(Results& results) {
  results.cases[0].limit = find_limit(results.cases[0], results.subjects[0]);
  return results.cases[0];
}

std::string headline_of(Results results) {
  with_limit(results);
  judge(results);
  return results.verdict.at(0).headline;
}

TEST_CASE("a case is set against the resource that would take longest over its own bytes") {
  Results cold = one_case(Cache::cold, 10);
  CHECK(with_limit(cold).limit->resource == Resource::storage);
  CHECK(about(*cold.cases[0].share(), 0.5));

  Results warm = one_case(Cache::warm, 0.25, 4);
  Run& run = warm.cases[0].runs[0];
  CHECK(with_limit(warm).limit->resource == Resource::bus);
  CHECK(about(*warm.cases[0].share(), 0.8));

  SECTION("a conversion that doubles the bytes loaded raises the ceiling with them") {
    warm.cases[0].setup.bytes_loaded *= 2;
    CHECK(about(*with_limit(warm).ceiling_gb_per_s(), 100));
    CHECK(about(*warm.cases[0].share(), 0.8));
  }
  SECTION("ranks that read the same pages load the cache each time, and a host's storage once") {
    run.bytes_read *= 4;
    CHECK(with_limit(warm).limit->resource == Resource::page_cache);
    CHECK(about(*warm.cases[0].ceiling_gb_per_s(), 25));
    warm.cases[0].asked = warm.cases[0].cache = Cache::cold;
    CHECK(about(with_limit(warm).limit->seconds, 5));
    warm.cases[0].setup.ranks[3].host = "b";
    CHECK(about(with_limit(warm).limit->seconds, 10));
  }
  SECTION("direct reads come from storage however warm the cache") {
    run.bytes_read_direct = run.bytes_read;
    CHECK(with_limit(warm).limit->resource == Resource::storage);
  }
  SECTION("a missing ceiling is not replaced by a looser one") {
    cold.subjects[0].ceilings[0].gb_per_s.reset();
    CHECK(!with_limit(cold).limit);
  }
}

TEST_CASE("the verdict names what limits the best case") {
  CHECK(headline_of(one_case(Cache::cold, 5.2)) == "Cold loads are limited by storage");
  CHECK(headline_of(one_case(Cache::warm, 0.22)) == "Warm loads are limited by the bus");
  Results slow = one_case(Cache::warm, 1);
  CHECK(headline_of(slow) == "Warm loads fall short of the bus");
  slow.cases[0].runs[0].cpu_seconds = 15;
  CHECK(headline_of(slow) == "Warm loads are limited by the CPUs");
}

TEST_CASE("packing shortens the time at the ceiling, and on the host costs the CPUs the unpacking") {
  Results results = one_case(Cache::cold, 6);  // 5 s of it at the ceiling
  Case& one = with_limit(results);
  results.subjects[0].packing = {.ratio = 0.6, .unpack_gb_per_s = 2};
  const auto estimate = [&] { return estimate_packed_seconds(one, results.subjects[0], results.machine); };
  CHECK(about(*estimate(), 4));

  one.setup.devices = 0;
  one.setup.threads = 16;
  one.runs[0].cpu_seconds = 3;
  CHECK(about(*estimate(), 4));
  one.setup.threads = 1;
  CHECK(about(*estimate(), 3 + 5));

  one.packed_seconds = estimate();
  judge(results);
  CHECK(test::contains(results.verdict[0].detail, "Packing would gain nothing"));
}

TEST_CASE("a straggler is named with its host") {
  Results results = one_case(Cache::warm, 2, 4);
  results.cases[0].runs[0].rank_seconds = {1, 1.1, 2, 0.9};
  results.cases[0].setup.ranks[2].host = "slow-host";
  CHECK(results.cases[0].stragglers() == std::vector<std::size_t>{2});
  judge(results);
  REQUIRE(results.warnings.size() == 1);
  CHECK(test::contains(results.warnings[0], "rank 2 (slow-host, cuda:0) takes 2.00 s"));
}

TEST_CASE("the baseline gate allows its tolerance and no more") {
  Gate gate{.baseline = {{"case", {10, 10 * gigabyte, "warm"}}}};
  gate.set_tolerance("20%");
  for (const double gb_per_s : {7.9, 8.1, 30.0}) {
    Results results = one_case(Cache::warm, 10 / gb_per_s);
    gate.apply(results);
    CHECK(results.failure.has_value() == (gb_per_s < 8));
  }
}

TEST_CASE("rounds run every case, in changing order, and change the cache's state once each") {
  std::vector<Case> cases(6);
  std::vector<Case*> all;
  for (Case& one : cases) {
    one.asked = all.size() % 2 == 0 ? Cache::cold : Cache::warm;
    all.push_back(&one);
  }
  unsigned changes = 0;
  Cache state = Cache::warm;
  for (unsigned round = 0; round < 4; ++round) {
    const auto order = order_of_round(all, round);
    CHECK(std::ranges::is_permutation(order, all));
    CHECK(order != order_of_round(all, round + 2));
    for (const Case* one : order) changes += std::exchange(state, one->asked) != one->asked ? 1 : 0;
  }
  CHECK(changes == 4);
}

TEST_CASE("timelines of ranks that end at different times add up") {
  const std::vector<std::vector<Moment>> ranks = {{{0, 0}, {1, 100}}, {{0, 0}, {2, 0}, {4, 40}}};
  const auto merged = merge_timelines(ranks, 4);
  for (const auto& [seconds, bytes] : merged) {
    CHECK(about(bytes, (100 * std::min(seconds, 1.0)) + (20 * std::max(seconds - 2, 0.0))));
  }
  CHECK(about(merged.back().seconds, 4));
}

TEST_CASE("scrubbing zeroes each rank's tensors, padded rows too, and nothing beyond them") {
  const auto memory = map_host_memory(4096);
  const std::span bytes(memory.get(), 4096);
  std::ranges::fill(bytes, std::byte{1});
  const std::vector<std::uint64_t> shape = {3, 10};
  const auto at = [&](unsigned rank, std::size_t offset, std::uint64_t stride) {
    return Tensor{"t", DType::bf16, shape, rank, {}, {memory, memory.get() + offset}, 60, stride};
  };
  scrub(std::vector{at(0, 512, 0), at(0, 256, 0), at(1, 2048, 100)});
  std::vector<std::byte> wanted(4096, std::byte{1});
  std::fill(&wanted[256], &wanted[572], std::byte{0});
  std::fill(&wanted[2048], &wanted[2268], std::byte{0});
  CHECK(std::ranges::equal(bytes, wanted));
}

TEST_CASE("a synthetic model of any size is about that size, and shards for up to 8 ranks") {
  for (const Family family : {Family::dense, Family::moe, Family::mla_fp8}) {
    for (std::uint64_t size = 1'000'000; size < 1000 * gigabyte; size = size * 9 / 2) {
      CAPTURE(name_of(family), size);
      const Blueprint blueprint = design_model(family, size);
      Catalog catalog{.files = {{}}};
      std::uint64_t total = 0;
      for (const Weight& weight : blueprint.weights) {
        catalog.tensors.push_back({weight.name, weight.dtype, weight.shape, 0, total, weight.bytes()});
        total += weight.bytes();
      }
      CHECK(std::abs((static_cast<double>(total) / static_cast<double>(size)) - 1) < 0.02);
      const Json config = parse_json(blueprint.config, "config", Failure::checkpoint);
      for (const unsigned tp : {2, 4, 8}) {
        const Layout layout = make_layout(catalog, config, {}, {.tp = tp, .rank = tp - 1});
        CHECK(layout.unmatched_bytes == 0);
        CHECK(std::ranges::count(layout.diagnostics, Severity::warning, &Diagnostic::severity) == 0);
      }
    }
  }
}

}  // namespace
}  // namespace fst::bench
