#include "schedule/window_order.hpp"

#include <algorithm>
#include <bit>

namespace fst {
namespace {

/// Works on several regions of the checkpoint at once. Where only some of it is cached, the disk is then
/// busy while the rest is copied, and no one needs to know beforehand which is which.
void interleave(std::vector<Window>& windows) {
  constexpr std::size_t regions = 7;
  constexpr std::size_t turn = 4;
  const std::size_t length = round_up(divide_up(windows.size(), regions), turn);
  std::vector<Window> mixed;
  mixed.reserve(windows.size());
  for (std::size_t along = 0; along < length; along += turn) {
    for (std::size_t at = along; at < windows.size(); at += length) {
      const auto group = std::span(windows).subspan(at, std::min(turn, windows.size() - at));
      mixed.insert(mixed.end(), group.begin(), group.end());
    }
  }
  windows = std::move(mixed);
}

/// In file order, a large tensor's rows go to one device after another, while the other buses stand idle.
/// This spreads each device's windows evenly over the run, and likewise those that feed most devices at once.
void take_turns(std::vector<Window>& windows, unsigned device_count) {
  const auto group_of = [&](const Window& window) -> unsigned {
    const unsigned devices = std::popcount(window.devices);
    return devices == 0 || 2 * devices > device_count ? device_count : std::countr_zero(window.devices);
  };
  std::vector<double> sizes(device_count + 1);
  for (const Window& window : windows) ++sizes[group_of(window)];
  std::vector<double> seen(sizes.size());
  std::vector<std::pair<double, Window>> timed;
  timed.reserve(windows.size());
  for (const Window& window : windows) {
    const unsigned group = group_of(window);
    timed.emplace_back(seen[group]++ / sizes[group], window);
  }
  std::ranges::stable_sort(timed, {}, &std::pair<double, Window>::first);
  std::ranges::transform(timed, windows.begin(), &std::pair<double, Window>::second);
}

}  // namespace

void order_windows(Schedule& schedule) {
  if (schedule.limits.keeps_file_order) return;
  interleave(schedule.windows);
  const auto feeds_some = [](const Window& window) { return window.devices != every_device; };
  if (schedule.device_count() > 1 && std::ranges::any_of(schedule.windows, feeds_some))
    take_turns(schedule.windows, schedule.device_count());
}

}  // namespace fst
