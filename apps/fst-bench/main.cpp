#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "apps/common/command.hpp"
#include "bench/bench.hpp"
#include "bench/formats.hpp"
#include "bench/gate.hpp"
#include "checkpoint/file_name.hpp"
#include "selftest/self_test.hpp"
#include "sys/cancel.hpp"
#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/text.hpp"

namespace {

using namespace fst;         // NOLINT(google-build-using-namespace)
using namespace fst::bench;  // NOLINT(google-build-using-namespace)

constexpr const char* footer = R"(Examples:
  fst-bench                                     a synthetic 1 GB model, cold and warm
  fst-bench MODEL --tp 1,2,4,8 --export-html report.html
  fst-bench --synthetic mla-fp8 --size 1GB,16GB --dir /mnt/nvme --io uring,pread,gds
  fst-bench s3://bucket/llama --queue-depth 2,8
  fst-bench MODEL --json > good.json; fst-bench MODEL --baseline good.json
  fst-bench MODEL --tp 8 --processes --share auto,off
  mpirun -n 8 --bind-to none fst-bench MODEL --tp 1,2,4,8
  fst-bench --self-test                         check the GPUs, for a bug report

Exit codes:
  0 done   1 a system or device call failed   2 wrong usage   3 bad checkpoint
  4 a check failed   5 device or every engine unavailable   6 too slow)";

struct Export {
  const char* name;
  const char* help;
  std::string (*render)(const Results&);
  std::string path;
};

constexpr std::array<std::string_view, 5> options_that_write = {"save", "pack", "force", "write-manifest",
                                                                "download"};
constexpr std::array<std::string_view, 3> only_for_self_test = {"self-test", "parts", "in-process"};
constexpr std::array<std::string_view, 4> also_for_self_test = {"device", "size", "dir", "timeout"};

struct Request {
  Sweep sweep;
  Gate gate;
  std::string baseline;
  selftest::Settings self_test;
  std::string timeout;             ///< whose meaning depends on --self-test, which may come later
  std::vector<std::string> given;  ///< the names of the options
  std::array<Export, 4> exports = {{{"export-json", "Write what --json prints", to_json},
                                    {"export-markdown", "Write the tables and the verdict", to_markdown},
                                    {"export-csv", "Write a row a case", to_csv},
                                    {"export-html", "Write one self-contained page with charts", to_html}}};

  [[nodiscard]] bool has(std::string_view option) const { return std::ranges::count(given, option) > 0; }
};

std::vector<app::Argument> bench_arguments(Request& request) {
  Sweep& sweep = request.sweep;
  std::vector<app::Argument> arguments;
  const auto to_sweep = [&](const std::string& name) {
    return [&sweep, name](const std::string& value) { sweep.set(name, value); };
  };
  const auto add = [&](const char* name, const char* value, const char* group, const char* help) {
    arguments.push_back({name, value, group, help, to_sweep(name)});
  };
  const auto add_path = [&](const char* name, const char* value, const char* group, const char* help,
                            std::string& path) {
    arguments.push_back({name, value, group, help, [name, &path](const std::string& text) {
                           if (text.empty()) fail(Failure::usage, "--{} cannot be '': give a path.", name);
                           path = text;
                         }});
  };
  add("cache", "C,...", "Measuring", "The page cache's state: cold, warm (default: both)");
  add("runs", "N", "Measuring", "Timed runs of each case (default 3)");
  add("warmup", "N", "Measuring", "Untimed runs before them (default 1)");
  arguments.push_back({"no-mmap", "", "Measuring", "Save time: do not run --io mmap to compare with",
                       [&](const std::string&) { sweep.compare_with_mmap = false; }});
  arguments.push_back({"processes", "", "Measuring", "Load each rank in a process of its own, as engines do",
                       [&](const std::string&) { sweep.forks = true; }});
  add("synthetic", "KIND", "Without a PATH", "dense (default), moe, mla-fp8");
  add("size", "SIZE,...", "Without a PATH", "Of the synthetic checkpoint (default 1GB)");
  add_path("dir", "DIR", "Without a PATH", "Where to write it (default: $TMPDIR, else /var/tmp)",
           sweep.folder);

  for (app::Argument& argument : app::load_arguments(sweep.options)) {
    if (std::ranges::count(options_that_write, argument.name) > 0) continue;
    if (argument.name == "min-gbps") argument.help = "Exit 6 if any case's median is slower than X GB/s";
    if (argument.name == "timeout") {
      argument.help = "Retry a failing server this long (90), or wait for a self-test's check (60)";
      argument.set = [&request](const std::string& value) { request.timeout = value; };
    }
    if (is_swept(argument.name)) {
      argument.value_name += ",...";
      argument.set = to_sweep(argument.name);
    }
    arguments.push_back(std::move(argument));
  }
  add_path("baseline", "FILE", "Checking", "Exit 6 if any case is slower than in this earlier --json",
           request.baseline);
  arguments.push_back({"tolerance", "PERCENT", "Checking",
                       "How much slower than the baseline is fine (default 10)",
                       [&](const std::string& value) { request.gate.set_tolerance(value); }});
  for (Export& target : request.exports) add_path(target.name, "FILE", "Output", target.help, target.path);

  selftest::Settings& self_test = request.self_test;
  arguments.push_back({"self-test", "", "Self-test",
                       "Check every GPU, or --device, and print a report for a bug",
                       [](const std::string&) {}});
  arguments.push_back({"parts", "P,...", "Self-test", "conformance, loads, speed, unpacking (default: all)",
                       [&](const std::string& value) { self_test.set_parts(value); }});
  arguments.push_back({"in-process", "", "Self-test", "For a debugger: no child processes, and no timeout",
                       [&](const std::string&) { self_test.in_process = true; }});

  for (app::Argument& argument : arguments) {
    argument.set = [&request, name = argument.name, set = argument.set](const std::string& value) {
      request.given.push_back(name);
      set(value);
    };
  }
  return arguments;
}

/// An option that would be ignored is refused.
void check_mode(const Request& request, const app::Invocation& invocation) {
  const bool tests = request.has("self-test");
  for (const std::string& name : request.given) {
    if (std::ranges::count(also_for_self_test, name) > 0 ||
        (std::ranges::count(only_for_self_test, name) > 0) == tests)
      continue;
    if (!tests) fail(Failure::usage, "--{} applies to --self-test. Add that, or leave it out.", name);
    fail(Failure::usage, "--self-test chooses its own loads. Leave --{} out.", name);
  }
  if (tests && (!invocation.paths.empty() || invocation.json || request.sweep.sizes.size() > 1))
    fail(Failure::usage,
         "--self-test makes its own model and prints text. Give no PATH, no --json, and at most one --size.");
}

void test_machine(Request& request) {
  selftest::Settings& settings = request.self_test;
  settings.device = request.sweep.options.device;
  settings.folder = request.sweep.folder;
  if (!request.sweep.sizes.empty()) settings.model_bytes = request.sweep.sizes.front();
  if (request.has("timeout")) settings.set_timeout(request.timeout);
  selftest::run_self_test(settings, app::print, app::check_interrupt);
}

/// So that a slip in a path does not show only after the measuring.
void check_writable(const Export& target) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path path = fs::absolute(target.path, ignored);
  // In `--export-html model.safetensors`, the model has become the option's value.
  if (const std::string name = path.filename(); classify_name(name) || name == "config.json") {
    fail(Failure::usage, "{} is a name for a checkpoint's file. Give --{} a file of its own.",
         quote(target.path), target.name);
  }
  const fs::path written = fs::is_other(path, ignored) ? path : path.parent_path();
  if (fs::is_directory(path, ignored) || access(written.c_str(), W_OK) != 0) {
    fail(Failure::system,
         "--{}: cannot write {}. Name a file in a folder that exists and that you may write to.", target.name,
         quote(target.path));
  }
}

Results measure_all(Request& request, const ProcessGroup& group) {
  Results results = list_cases(group, request.sweep);
  group.together(1, [&] {
    if (request.has("tolerance") && request.baseline.empty())
      fail(Failure::usage, "--tolerance applies to a --baseline. Add one, or leave --tolerance out.");
    if (!request.baseline.empty()) request.gate.read_baseline(request.baseline, results);
    for (const Export& target : request.exports) {
      if (!target.path.empty()) check_writable(target);
    }
  });
  std::optional<app::ProgressBar> bar(std::in_place);
  measure(
      group, request.sweep, results, [&](const Progress& progress) { bar->show(progress); },
      [&](const std::string& text) {
        bar.emplace();  // wipes the line
        if (group.rank() == 0) app::inform(text);
      });
  return results;
}

/// Gives the exit code. Whatever fails now, the figures are still printed.
int publish(Request& request, Results& results, bool json) {
  request.gate.min_gbps = request.sweep.options.min_gbps;
  request.gate.apply(results);
  for (const Export& target : request.exports) {
    try {
      if (!target.path.empty()) replace_file(target.path, target.render(results));
    } catch (const Error& error) {
      if (results.failure) app::complain(results.failure->what());
      results.failure = error;
    }
  }
  app::print(json ? to_json(results) : to_text(results, app::stdout_has_color()));
  if (!results.failure) return 0;
  app::complain(results.failure->what());
  return results.failure->exit_code();
}

}  // namespace

int main(int argc, char** argv) {
  Request request;
  Transport* transport = nullptr;
  bool others_may_wait = true;
  int published = 0;
  // The first process speaks for the job, and its exit code is the job's.
  const auto run = [&](const app::Invocation& invocation) {
    check_mode(request, invocation);
    if (request.has("self-test")) return test_machine(request);
    if (request.has("timeout")) request.sweep.options.set("timeout", request.timeout);
    request.sweep.paths = invocation.paths;
    const CancelScope interruptible(app::check_interrupt);
    transport = start_job(request.sweep);
    const ProcessGroup group(transport, app::check_interrupt);
    try {
      Results results = measure_all(request, group);
      others_may_wait = false;
      if (group.rank() == 0) published = publish(request, results, invocation.json);
    } catch (const GroupError&) {
      others_may_wait = false;
      if (group.rank() == 0) throw;
    }
  };
  const int code =
      app::run_command({"fst-bench", "Measures how fast this machine loads a model, and what holds it back.",
                        footer, bench_arguments(request), run},
                       argc, argv);
  if (transport != nullptr) others_may_wait ? transport->abort(code) : transport->finish();
  return code != 0 ? code : published;
}
