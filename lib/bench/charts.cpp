#include "bench/charts.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "bench/table.hpp"
#include "sys/text.hpp"

namespace fst::bench {
namespace {

constexpr double panel_width = 520;
constexpr unsigned series_colors = 8;

/// From zero to a round number at or above the largest value, mapped onto pixels.
class Axis {
 public:
  Axis(double largest, double from_pixel, double to_pixel) : from_(from_pixel), to_(to_pixel) {
    constexpr double most_steps = 6;
    largest = largest > 0 ? largest : 1;
    const double power = std::pow(10, std::floor(std::log10(largest / most_steps)));
    for (const double multiple : {10, 5, 2, 1}) {
      if (largest / (multiple * power) <= most_steps) step_ = multiple * power;
    }
    steps_ = static_cast<int>(std::ceil(largest / step_));
  }

  [[nodiscard]] double operator()(double value) const {
    return from_ + ((to_ - from_) * value / (step_ * steps_));
  }

  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> values;
    for (int i = 0; i <= steps_; ++i) values.push_back(i * step_);
    return values;
  }

 private:
  double from_;
  double to_;
  double step_ = 1;
  int steps_ = 1;
};

class Drawing {
 public:
  Drawing(double width, double height, std::string_view title)
      : out_(fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">)", width, height,
                         escape_html(title))) {}

  void line(std::string_view style, double x1, double y1, double x2, double y2) {
    out_ += fmt::format(R"(<line class="{}" x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}"/>)", style, x1,
                        y1, x2, y2);
  }

  void box(std::string_view style, double x, double y, double width, double height, std::string_view tip) {
    out_ += fmt::format(
        R"(<rect class="{}" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" rx="2"><title>{}</title></rect>)",
        style, x, y, width, height, escape_html(tip));
  }

  void shape(std::string_view style, const std::string& path, std::string_view tip) {
    out_ += fmt::format(R"(<path class="{}" d="{}"><title>{}</title></path>)", style, path, escape_html(tip));
  }

  void text(std::string_view style, double x, double y, std::string_view words) {
    out_ +=
        fmt::format(R"(<text class="{}" x="{:.1f}" y="{:.1f}">{}</text>)", style, x, y, escape_html(words));
  }

  /// Level grid lines, with their values on the left.
  void levels(const Axis& y, double left, double right) {
    for (const double tick : y.ticks()) {
      line("grid", left, y(tick), right, y(tick));
      text("soft end", left - 6, y(tick) + 4, fmt::format("{:g}", tick));
    }
  }

  std::string finish() { return out_ + "</svg>\n"; }

 private:
  std::string out_;
};

/// Within one panel the checkpoint and the cache go without saying.
std::string short_name(const Case& one) {
  return std::string(trim(fmt::format("TP {} {}", one.options.tp, tuning_flags(one.options))));
}

struct TimeUnit {
  double per_second;
  const char* name;
};

TimeUnit unit_for(double seconds) { return seconds < 1 ? TimeUnit{1e3, "ms"} : TimeUnit{1, "s"}; }

}  // namespace

std::string escape_html(std::string_view text) {
  std::string out;
  for (const char c : printable(text)) {
    const bool special = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    out += special ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return out;
}

std::string ceiling_chart(Cases cases) {
  constexpr double row = 46;
  constexpr double bar = 16;
  double largest = 0;
  for (const Case* one : cases) {
    largest = std::max({largest, one->rate_in(std::ranges::min(one->samples())),
                        one->ceiling_gb_per_s().value_or(0),
                        one->mmap_seconds ? one->rate_in(*one->mmap_seconds) : 0});
  }
  const Axis x(largest, 6, panel_width - 14);
  const double bottom = row * static_cast<double>(cases.size());
  Drawing svg(panel_width, bottom + 22, "Each case's speed against its ceiling");
  for (const double tick : x.ticks()) {
    svg.line("grid", x(tick), bottom - 2, x(tick), bottom + 4);
    svg.text(tick == 0 ? "soft" : "soft middle", tick == 0 ? x(0) - 3 : x(tick), bottom + 18,
             tick == 0 ? "0 GB/s" : fmt::format("{:g}", tick));
  }
  svg.line("grid", x(0), bottom - 2, x(x.ticks().back()), bottom - 2);
  double top = 0;
  for (const Case* one : cases) {
    const double y = top + 20;
    const double middle = y + (bar / 2);
    std::string figure = format_rate(one->gb_per_s()) + " GB/s";
    if (one->limit) {
      figure += fmt::format(" · {} of {}", format_share(*one->share()), name_of(one->limit->resource));
      svg.box("ceiling", x(0), y, x(*one->ceiling_gb_per_s()) - x(0), bar,
              fmt::format("ceiling: {} GB/s", format_rate(*one->ceiling_gb_per_s())));
    }
    svg.text("strong", x(0), top + 14, short_name(*one));
    svg.text("end", panel_width - 14, top + 14, figure);
    svg.box("bar", x(0), y, x(one->gb_per_s()) - x(0), bar, "median: " + format_seconds(one->seconds()));
    const auto [fastest, slowest] = std::ranges::minmax(one->samples());
    svg.line("range", x(one->rate_in(slowest)), middle, x(one->rate_in(fastest)), middle);
    if (one->mmap_seconds && one->options.io != Io::mmap) {
      const double rate = one->rate_in(*one->mmap_seconds);
      svg.shape("mmap", fmt::format("M{:.1f} {:.1f}l5 5l-5 5l-5 -5z", x(rate), middle - 5),
                fmt::format("mmap: {} GB/s", format_rate(rate)));
    }
    top += row;
  }
  return svg.finish();
}

std::string rank_chart(const Case& measured) {
  constexpr double width = 250;
  constexpr double left = 36;
  constexpr double bottom = 124;
  const double longest = std::ranges::max(measured.samples());
  const TimeUnit unit = unit_for(longest);
  const Axis y(longest * unit.per_second, bottom, 26);
  Drawing svg(width, bottom + 20, "Each rank's time in " + measured.name);
  svg.text("strong", left, 12, short_name(measured));
  svg.text("soft end", left - 6, 12, unit.name);
  svg.levels(y, left, width - 4);
  const auto& ranks = measured.setup.ranks;
  const double pitch = (width - 4 - left) / static_cast<double>(ranks.size());
  const double thickness = std::min(pitch * 0.7, 30.0);
  const auto slow = measured.stragglers();
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const double middle = left + (pitch * (static_cast<double>(i) + 0.5));
    const double seconds = measured.rank_seconds(i);
    const double top = y(seconds * unit.per_second);
    svg.box(std::ranges::count(slow, i) > 0 ? "straggler" : "bar", middle - (thickness / 2), top, thickness,
            bottom - top,
            fmt::format("rank {} on {}, {}: {}", ranks[i].rank, ranks[i].host, ranks[i].device,
                        format_seconds(seconds)));
    const auto time_of = [&](const Run& run) { return run.rank_seconds[i] * unit.per_second; };
    const auto [fastest, slowest] = std::ranges::minmax_element(measured.runs, {}, time_of);
    svg.line("range", middle, y(time_of(*fastest)), middle, y(time_of(*slowest)));
    if (i % ((ranks.size() + 7) / 8) == 0)
      svg.text("soft middle", middle, bottom + 15, std::to_string(ranks[i].rank));
  }
  return svg.finish();
}

std::string timeline_chart(Cases cases) {
  constexpr double left = 40;
  constexpr double right = panel_width - 14;
  constexpr double bottom = 170;
  cases = cases.first(std::min<std::size_t>(cases.size(), series_colors));
  // Over two steps, since reads finish in bursts.
  const auto rate_at = [](const std::vector<Moment>& timeline, std::size_t i) {
    if (i == 0) return 0.0;
    const Moment& next = timeline[std::min(i + 1, timeline.size() - 1)];
    return (next.bytes_read - timeline[i - 1].bytes_read) / (next.seconds - timeline[i - 1].seconds) / 1e9;
  };
  double longest = 0;
  double highest = 0;
  for (const Case* one : cases) {
    const Run& run = one->middle_run();
    longest = std::max(longest, run.seconds);
    for (std::size_t i = 0; i < run.timeline.size(); ++i)
      highest = std::max(highest, rate_at(run.timeline, i));
  }
  const TimeUnit unit = unit_for(longest);
  const Axis x(longest * unit.per_second, left, right);
  const Axis y(highest, bottom, 26);
  Drawing svg(panel_width, bottom + 22, "Reading speed over time");
  svg.text("soft", 0, 12, "GB/s read");
  svg.levels(y, left, right);
  for (const double tick : x.ticks()) {
    svg.text("soft middle", x(tick), bottom + 18,
             tick == 0 ? fmt::format("0 {}", unit.name) : fmt::format("{:g}", tick));
  }
  std::string legend;
  for (std::size_t series = 0; series < cases.size(); ++series) {
    const auto& timeline = cases[series]->middle_run().timeline;
    std::string path;
    for (std::size_t i = 0; i < timeline.size(); ++i) {
      path += fmt::format("{}{:.1f} {:.1f}", i == 0 ? 'M' : 'L', x(timeline[i].seconds * unit.per_second),
                          y(rate_at(timeline, i)));
    }
    svg.shape(fmt::format("curve s{}", series), path, cases[series]->name);
    legend += fmt::format(R"(<span><i class="stroke s{}"></i>{}</span>)", series,
                          escape_html(short_name(*cases[series])));
  }
  return fmt::format("{}<p class=\"legend\">{}</p>\n", svg.finish(), legend);
}

}  // namespace fst::bench
