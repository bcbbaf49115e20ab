#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <string>

#include "markup.hpp"
#include "run_record.hpp"

// The page's pictures, as SVG.
namespace report {

inline std::string colour_of(const std::string& cause) {
  static const std::map<std::string, std::string> colours{
      {"training", "#3d9970"},         {"startup", "#9aa5b1"},       {"data_wait", "#b08968"},
      {"checkpoint_stall", "#4a90d9"}, {"detection", "#d64545"},     {"regrouping", "#f08c3a"},
      {"restore", "#e6c229"},          {"repeated_work", "#9b59b6"}, {"missing_ranks", "#e58fb1"},
      {"between_restarts", "#52606d"}, {"slow_steps", "#a9c94a"},    {"other", "#cbd2d9"}};
  const auto found = colours.find(cause);
  return found != colours.end() ? found->second : "#39b5c0";
}

inline std::string duration_text(double seconds) {
  if (seconds < 600) return fmt::format("{:.3g} s", seconds);
  if (seconds < 36'000) return fmt::format("{:.3g} min", seconds / 60);
  return seconds < 360'000 ? fmt::format("{:.3g} h", seconds / 3600)
                           : fmt::format("{:.3g} d", seconds / 86'400);
}

inline std::string text_at(double x, double y, const char* anchor, const std::string& text) {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}'>{}</text>", x, y, anchor,
                     as_markup(text));
}

/// A line through the means of at most 400 runs of samples, in the band of their extremes.
inline std::string line_chart(const series& samples) {
  constexpr double left = 74;
  constexpr double width = 368;
  constexpr double height = 120;
  const auto [least, most] = std::ranges::minmax(samples.all(), {}, &sample::value);
  const auto [first, last] = std::ranges::minmax(samples.all(), {}, &sample::step);
  const auto point = [&, low = least.value, range = most.value - least.value, begin = first.step,
                      steps = last.step - first.step](std::int64_t step, double value) {
    return fmt::format("{:.1f},{:.1f} ",
                       left + width * (steps > 0 ? double(step - begin) / double(steps) : 0.5),
                       10 + height * (range > 0 ? 1 - (value - low) / range : 0.5));
  };
  std::string line;
  std::string band;
  const auto stride = (samples.size() + 399) / 400;
  for (std::size_t i = 0; i < samples.size(); i += stride) {
    const auto some = samples.between(i, std::min(i + stride, samples.size()));
    double mean = 0;
    for (const auto each : some) mean += each.value / double(some.size());
    const auto [low, high] = std::ranges::minmax(some, {}, &sample::value);
    line += point(some.front().step, mean);
    band.insert(0, point(some.front().step, low.value))
        .append(point(some.front().step, high.value));
  }
  // A line's round ends make a dot.
  if (samples.size() == 1) line += line + "' style='stroke-width:6";
  return fmt::format("<svg viewBox='0 0 450 152'><path class='axis' d='M{} 10v{}h{}'/>", left,
                     height, width) +
         fmt::format("<polygon class='band' points='{}'/><polyline class='line' points='{}'/>",
                     band, line) +
         text_at(left - 5, 14, "end", fmt::format("{:.4g}", most.value)) +
         text_at(left - 5, 10 + height, "end", fmt::format("{:.4g}", least.value)) +
         text_at(left, 146, "start", fmt::format("step {}", first.step)) +
         text_at(left + width, 146, "end", std::to_string(last.step)) + "</svg>";
}

/// A lane for each rank, or for each run of ranks, coloured by the ledger. Faults are marked on
/// their culprits.
class timeline_chart {
 public:
  explicit timeline_chart(const run_record& run)
      : run_{&run},
        wanted_{run.most_ranks},
        ranks_per_lane_{(wanted_ + most_lanes - 1) / most_lanes},
        lanes_{(wanted_ + ranks_per_lane_ - 1) / ranks_per_lane_} {}

  std::string draw() const {
    const double bottom = top + lane * double(lanes_);
    auto svg = fmt::format("<svg id='timeline' viewBox='0 0 960 {}'>", bottom + 22);
    for (const auto& each : run_->summary.timeline) svg += draw(each);
    for (const auto& each : run_->summary.slowdowns)
      svg += draw({"slow_steps", each.generation, each.begin, each.end});
    for (std::int64_t i = 0; i < lanes_; ++i) {
      const auto first = i * ranks_per_lane_;
      const auto last = std::min(first + ranks_per_lane_, wanted_) - 1;
      svg += fmt::format("<path class='gap' d='M{} {}h{}'/>", left, y_of(first), width);
      svg += text_at(
          left - 6, y_of(first) + lane - 4, "end",
          first == last ? fmt::format("rank {}", first) : fmt::format("{}-{}", first, last));
    }
    for (const auto& each : run_->notices) {
      if (each.name == "fault") svg += mark(each);
    }
    for (int tick = 0; tick <= 4; ++tick) {
      svg += text_at(left + width * tick / 4, bottom + 16, tick == 4 ? "end" : "middle",
                     duration_text((run_->end() - run_->begin()) * tick / 4));
    }
    return svg + "</svg>";
  }

 private:
  static constexpr std::int64_t most_lanes = 24;
  static constexpr double left = 90;
  static constexpr double width = 865;
  static constexpr double top = 4;
  static constexpr double lane = 16;

  double x_of(double time) const {
    const double whole = std::max(run_->end() - run_->begin(), 1e-9);
    return left + width * std::clamp((time - run_->begin()) / whole, 0.0, 1.0);
  }

  double y_of(std::int64_t rank) const {
    return top + lane * double(rank) / double(ranks_per_lane_);
  }

  std::string draw(const stint::run_summary::period& span) const {
    const auto known = run_->ranks.find(span.generation);
    const bool has_ranks =
        known != run_->ranks.end() &&
        (span.cause == "training" || span.cause == "repeated_work" || span.cause == "slow_steps");
    const auto present = has_ranks ? known->second : wanted_;
    const auto box = [&](const std::string& cause, std::int64_t from, std::int64_t to) {
      return fmt::format(
          "<rect x='{:.2f}' y='{:.2f}' width='{:.2f}' height='{:.2f}' fill='{}'><title>{}, {}, "
          "generation {}</title></rect>",
          x_of(span.begin), y_of(from), x_of(span.end) - x_of(span.begin), y_of(to) - y_of(from),
          colour_of(cause), as_markup(label_of(cause)), duration_text(span.end - span.begin),
          span.generation);
    };
    return box(span.cause, 0, present) +
           (present < wanted_ ? box("missing_ranks", present, wanted_) : "");
  }

  std::string mark(const notice& fault) const {
    std::set<std::int64_t> lanes;
    for (const auto rank : fault.culprits) lanes.insert(rank / ranks_per_lane_);
    auto marks =
        fmt::format("<g class='fault'><title>{}</title><path d='M{:.1f} 0v{}'/>",
                    as_markup(fault.sentence), x_of(fault.time), top + lane * double(lanes_));
    for (const auto each : lanes) {
      marks += fmt::format("<circle cx='{:.1f}' cy='{}' r='4.5'/>", x_of(fault.time),
                           top + lane * (double(each) + 0.5));
    }
    return marks + "</g>";
  }

  const run_record* run_;
  std::int64_t wanted_;
  std::int64_t ranks_per_lane_;
  std::int64_t lanes_;
};

}  // namespace report
