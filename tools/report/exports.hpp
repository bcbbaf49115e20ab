#pragma once

#include <fmt/compile.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <ostream>
#include <string>
#include <utility>

#include "json_output.hpp"
#include "run_record.hpp"

// The outputs that hold every sample. They are written as they are made, since they grow with the
// steps.
namespace report {

/// A number that JSON readers take for a real one even if it is whole.
inline std::string json_real(double value) {
  if (!std::isfinite(value)) return "null";
  auto text = fmt::format(FMT_COMPILE("{}"), value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

/// Writes the JSON object `summary` with one more member, `series`.
inline void write_with_series(std::ostream& out, const json& summary, const run_record& run) {
  auto text = json_text(summary);
  text.back() = ',';
  out << text << R"("series":{)";
  for (const auto* comma = ""; const auto& [name, samples] : run.series) {
    out << std::exchange(comma, ",") << json_text(name) << ":[";
    for (const auto* before = ""; const auto [step, time, value] : samples.all()) {
      out << fmt::format(FMT_COMPILE("{}[{},{},{}]"), std::exchange(before, ","), step,
                         json_real(time), json_real(value));
    }
    out << ']';
  }
  out << "}}\n";
}

/// Writes a row for each sample, one series after another.
inline void write_csv(std::ostream& out, const run_record& run) {
  out << "series,step,time,value\n";
  for (const auto& [name, samples] : run.series) {
    std::string quoted;
    for (const char each : name) quoted.append(each == '"' ? 2 : 1, each);
    for (const auto [step, time, value] : samples.all())
      out << fmt::format(FMT_COMPILE("\"{}\",{},{},{}\n"), quoted, step, time, value);
  }
}

/// Writes the run in Chrome's trace format, which Perfetto opens.
inline void write_trace(std::ostream& out, const run_record& run) {
  const auto ticks = [&](double time) -> std::int64_t {
    return std::llround(std::clamp(time - run.begin(), 0.0, 1e12) * 1e6);
  };
  const auto* comma = "";
  // `name` is a JSON string, and `more` is one more member.
  const auto add = [&](char phase, int track, const std::string& name, double time,
                       const std::string& more) {
    out << fmt::format(FMT_COMPILE(R"({}{{"ph":"{}","pid":1,"tid":{},"name":{},"ts":{},{}}})"),
                       std::exchange(comma, ","), phase, track, name, ticks(time), more);
  };
  const auto argument = [](const char* name, const std::string& value) {
    return fmt::format(FMT_COMPILE(R"("args":{{"{}":{}}})"), name, value);
  };
  // From rounded ends, since Perfetto drops slices that overlap.
  const auto add_slice = [&](int track, const std::string& name, double begin, double end) {
    add('X', track, name, begin, fmt::format(R"("dur":{})", ticks(end) - ticks(begin)));
  };
  out << R"({"traceEvents":[)";
  add('M', 0, json_text("process_name"), 0, argument("name", json_text(run.name)));
  for (int track = 0; const auto* name : {"ledger", "steps", "incidents", "slow steps"})
    add('M', ++track, json_text("thread_name"), 0, argument("name", json_text(name)));
  for (const auto& each : run.summary.timeline)
    add_slice(1, json_text(label_of(each.cause)), each.begin, each.end);
  for (const auto& each : run.notices)
    add('i', 3, json_text(each.name), each.time, argument("what", json_text(each.sentence)));
  for (const auto& each : run.summary.slowdowns)
    add_slice(4, json_text("slow steps: " + each.cause), each.begin, each.end);
  for (const auto& [name, samples] : run.series) {
    const auto quoted = json_text(name);
    for (const auto [step, time, value] : samples.all()) {
      add('C', 0, quoted, time, argument("value", json_real(value)));
      if (name == "step_s") add_slice(2, fmt::format(R"("step {}")", step), time - value, time);
    }
  }
  out << "]}";
}

}  // namespace report
