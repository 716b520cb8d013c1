#include "selftest/self_test.hpp"

#include <algorithm>
#include <bit>
#include <fstream>
#include <list>

#include "bench/host.hpp"
#include "devices/devices.hpp"
#include "selftest/conformance.hpp"
#include "selftest/loads.hpp"
#include "selftest/scoresheet.hpp"
#include "sys/launcher.hpp"
#include "sys/stopwatch.hpp"
#include "sys/text.hpp"

namespace fst::selftest {
namespace {

std::shared_ptr<Device> open_named(const std::string& device) {
  return open_devices(choose_devices(device, false).devices).front();
}

std::vector<Check> conformance_checks(const std::string& device, const Settings& settings) {
  std::vector<std::vector<ConformanceCheck>> families;
  if (settings.conformance) families = {copy_checks(), convert_checks(), caller_memory_checks()};
  if (settings.unpacking) families.push_back(unpack_checks());
  std::vector<Check> checks;
  for (const auto& family : families) {
    for (const ConformanceCheck& check : family) {
      const auto run = [device, check] {
        Rig rig(open_named(device), check.seed);
        try {
          check.run(rig);
        } catch (const Error& error) {
          if (rig.context.empty()) throw;
          fail(error.failure(), "{}: {}", rig.context, error.what());
        }
        return std::string();
      };
      checks.push_back({check.name, run});
    }
  }
  return checks;
}

/// Gives their names, with spaces between them.
Check listing_of(const std::string& devices) {
  const auto run = [devices] {
    std::vector<std::string> names;
    for (const DeviceInfo& device : choose_devices(devices, false).devices)
      names.push_back(name_of(device.id));
    return join(names, " ");
  };
  return {"listing " + printable(devices), run};
}

std::string distribution() {
  constexpr std::string_view key = "PRETTY_NAME=\"";
  std::ifstream in("/etc/os-release");
  for (std::string line; std::getline(in, line);) {
    if (line.starts_with(key)) return printable(split(line, '"').at(1));
  }
  return "an unknown distribution";
}

/// One vendor's devices, as far as one model can be spread over them.
struct Team {
  std::vector<std::string> devices;

  /// The synthetic models shard for 1, 2, 4 and 8 ranks. Further ranks go round the devices.
  static constexpr std::size_t most_ranks = 8;
  [[nodiscard]] unsigned tp() const { return std::bit_ceil(devices.size()); }

  [[nodiscard]] std::string spelling() const {
    std::string text = devices.front();
    for (const std::string& device : std::span(devices).subspan(1))
      text.append(",").append(split(device, ':').back());
    return text;
  }
};

class SelfTest {
 public:
  SelfTest(const Settings& settings, const std::function<void(std::string_view)>& print,
           const std::function<void()>& poll)
      : settings_(settings), poll_(poll), sheet_(print) {}

  void run() {
    survey();
    try {
      if (!devices_.empty()) start_and_check_conformance();
      if (!devices_.empty() && settings_.loads) check_loads();
      if (!devices_.empty() && settings_.speed) check_speed();
    } catch (const Error& error) {
      obstacle_ = error;
    }
    conclude();
  }

 private:
  struct Lane {
    std::string device;
    std::unique_ptr<Runner> runner;
  };

  [[nodiscard]] bool takes_all_gpus() const { return lower(trim(settings_.device)) == "auto"; }

  [[nodiscard]] Lane start(const std::string& device, std::vector<Check> checks) const {
    const auto timeout = settings_.in_process ? std::nullopt : std::optional(settings_.timeout_seconds);
    return {device, std::make_unique<Runner>(std::move(checks), timeout, poll_)};
  }

  /// The lanes have the same checks, and work at once.
  void finish(const std::list<Lane>& lanes) {
    while (!lanes.empty() && !lanes.front().runner->done()) {
      const Check& check = lanes.front().runner->upcoming();
      std::vector<DeviceOutcome> outcomes;
      for (const Lane& lane : lanes) outcomes.push_back({lane.device, lane.runner->next()});
      sheet_.record(check, outcomes);
    }
  }

  void run_alone(std::vector<Check> checks) {
    std::list<Lane> lanes;
    lanes.push_back(start("", std::move(checks)));
    finish(lanes);
  }

  void describe_host() const {
    const bench::Machine machine = bench::describe_machine({nullptr, poll_});
    sheet_.write("", fmt::format("fst {} self-test", version()));
    sheet_.write("  system    ", fmt::format("{}, {}", machine.kernel, distribution()));
    sheet_.write("  CPU       ",
                 fmt::format("{}, {}, {} of memory", machine.cpu, format_count(machine.cpus, "CPU"),
                             format_bytes(machine.memory_bytes)));
    // With this an AMD GPU passes for another.
    if (const auto disguise = environment("HSA_OVERRIDE_GFX_VERSION"))
      sheet_.write("  setting   ", "HSA_OVERRIDE_GFX_VERSION=" + printable(*disguise));
  }

  /// Finds the devices, and prints what the machine is.
  void survey() {
    std::vector<Check> checks = takes_all_gpus() ? std::vector{listing_of("cuda:all"), listing_of("rocm:all")}
                                                 : std::vector{listing_of(settings_.device)};
    const std::size_t listings = checks.size();
    checks.push_back({"fst-load --info", [] { return to_text(describe_system()); }});
    const Lane lane = start("", checks);
    std::vector<Outcome> outcomes;
    while (outcomes.size() < listings) {
      outcomes.push_back(lane.runner->next());
      if (outcomes.back().threw(Failure::usage)) throw Error(Failure::usage, outcomes.back().text);
    }

    describe_host();
    if (const Outcome info = lane.runner->next(); info.end == Outcome::End::held) {
      sheet_.write("", "");
      constexpr std::size_t label_columns = 12;
      for (const std::string_view line : split(trim(info.text), '\n')) {
        const std::size_t lead = line.starts_with(' ') ? std::min(line.size(), label_columns) : 0;
        sheet_.write(line.substr(0, lead), line.substr(lead));
      }
    } else {
      sheet_.record(checks.back(), {{"", info}});
    }
    for (std::size_t i = 0; i < listings; ++i) {
      if (outcomes[i].end == Outcome::End::held) {
        for (const std::string_view name : split(outcomes[i].text, ' ')) devices_.emplace_back(name);
      } else if (!outcomes[i].threw(Failure::unavailable)) {
        sheet_.record(checks[i], {{"", outcomes[i]}});
      } else if (!takes_all_gpus()) {
        refusals_.push_back(outcomes[i].text);
      }
    }
  }

  /// Keeps the devices that start. One process does both, since starting a runtime can take seconds.
  void start_and_check_conformance() {
    std::list<Lane> lanes;
    for (const std::string& device : std::exchange(devices_, {})) {
      std::vector<Check> checks = conformance_checks(device, settings_);
      const auto open = [device] {
        open_named(device);
        return std::string();
      };
      checks.insert(checks.begin(), {device + " starts", open});
      lanes.push_back(start(device, std::move(checks)));
    }
    sheet_.heading("Starting");
    lanes.remove_if([&](const Lane& lane) {
      const Check& check = lane.runner->upcoming();
      const Outcome outcome = lane.runner->next();
      if (outcome.end == Outcome::End::threw) {
        refusals_.push_back(outcome.text);
        sheet_.row("skipped", lane.device + " cannot be used: see the end");
      } else {
        sheet_.record(check, {{"", outcome}});
      }
      if (outcome.end == Outcome::End::held) devices_.push_back(lane.device);
      return outcome.end != Outcome::End::held;
    });
    if (settings_.unpacking && !lanes.empty()) sheet_.heading("Conformance on " + join(devices_));
    finish(lanes);
  }

  [[nodiscard]] std::vector<Team> teams() const {
    std::vector<Team> teams;
    for (const std::string& device : devices_) {
      if (teams.empty() || split(teams.back().devices.front(), ':').front() != split(device, ':').front())
        teams.emplace_back();
      if (teams.back().devices.size() < (device == "cpu" ? 1 : Team::most_ranks))
        teams.back().devices.push_back(device);
    }
    return teams;
  }

  void check_loads() {
    // Several windows long, and quick to compute again on the CPU.
    const std::uint64_t bytes = std::min<std::uint64_t>(settings_.model_bytes, 32'000'000);
    const LoadModels models{{settings_.folder, bench::Family::dense, bytes, poll_},
                            {settings_.folder, bench::Family::mla_fp8, bytes, poll_}};
    sheet_.heading("Loads with --verify full on " + join(devices_));
    std::list<Lane> lanes;
    for (const std::string& device : devices_) lanes.push_back(start(device, load_checks(models, device)));
    finish(lanes);
    lanes.clear();
    for (const Team& team : teams()) {
      if (team.tp() == 1) continue;
      sheet_.heading("Loads with --verify full across " + team.spelling());
      run_alone(spread_load_checks(models, team.spelling(), team.tp()));
    }
  }

  void check_speed() {
    const ScratchModel model(settings_.folder, bench::Family::dense, settings_.model_bytes, poll_);
    sheet_.heading(fmt::format("Speed of verified loads of a cached {} model on {}",
                               format_bytes(settings_.model_bytes), bench::file_system_of(model.path())));
    for (const Team& team : teams()) {
      const std::string& first = team.devices.front();
      std::vector checks{speed_check(model, first, 1, Io::automatic)};
      if (team.tp() > 1) checks.push_back(speed_check(model, team.spelling(), team.tp(), Io::automatic));
      if (first != "cpu") checks.push_back(speed_check(model, first, 1, Io::gds));
      run_alone(std::move(checks));
    }
  }

  [[nodiscard]] std::optional<Error> verdict() const {
    if (sheet_.failed() > 0) return Error(Failure::integrity, "the self-test failed");
    if (obstacle_) return Error(obstacle_->failure(), "the self-test could not finish");
    if (devices_.empty()) return Error(Failure::unavailable, "no GPU can be used");
    if (!refusals_.empty() && !takes_all_gpus())
      return Error(Failure::unavailable, "a device that was named cannot be used");
    return std::nullopt;
  }

  void conclude() const {
    const std::optional<Error> error = verdict();
    sheet_.heading(fmt::format("Result: {}", error ? error->what() : "passed"));
    if (!devices_.empty() || sheet_.failed() > 0)
      sheet_.write("  ", fmt::format("{}, in {:.1f} s.", sheet_.totals(), clock_.seconds()));
    if (!settings_.conformance || !settings_.loads || !settings_.speed)
      sheet_.write("  ", "--parts left some checks out.");
    for (const std::string& refusal : refusals_) sheet_.write("  ", refusal);
    if (obstacle_) sheet_.write("  ", obstacle_->what());
    if (devices_.empty() && refusals_.empty() && sheet_.failed() == 0) {
      sheet_.write("  ",
                   "The list of devices gives each vendor's reason. Install NVIDIA's driver or AMD's ROCm, "
                   "and let this user or container reach the GPU. --device cpu checks the host instead.");
    }
    if (error) fail(error->failure(), "{}. See the report.", error->what());
  }

  const Settings& settings_;
  const std::function<void()>& poll_;
  Scoresheet sheet_;
  Stopwatch clock_;
  std::vector<std::string> devices_;
  std::vector<std::string> refusals_;  ///< why other devices can't be used
  std::optional<Error> obstacle_;      ///< what ended the test early, such as a full disk
};

}  // namespace

void Settings::set_parts(std::string_view list) {
  conformance = unpacking = loads = speed = false;
  for (const std::string_view item : split(list, ',')) {
    const std::string part = lower(trim(item));
    if (part == "conformance") {
      conformance = unpacking = true;
    } else if (part == "unpacking") {
      unpacking = true;
    } else if (part == "loads") {
      loads = true;
    } else if (part == "speed") {
      speed = true;
    } else {
      fail(Failure::usage, "--parts cannot be {}: choose from conformance, loads, speed, unpacking.",
           quote(list));
    }
  }
}

void Settings::set_timeout(std::string_view seconds) {
  timeout_seconds = parse_double(trim(seconds)).value_or(0);
  if (timeout_seconds <= 0)
    fail(Failure::usage, "--timeout cannot be {}: give seconds, more than 0.", quote(seconds));
}

void run_self_test(const Settings& settings, const std::function<void(std::string_view)>& print,
                   const std::function<void()>& poll) {
  // Its loads would each take this process for one rank, and leave the others out.
  if (const auto launcher = find_launcher(); launcher && launcher->world_size > 1) {
    fail(Failure::usage, "{} started {} processes, and --self-test uses all GPUs from one. Start just one.",
         launcher->name, launcher->world_size);
  }
  SelfTest(settings, print, poll).run();
}

}  // namespace fst::selftest
