#pragma once

#include <fmt/core.h>

#include <string>

#include "advice.hpp"
#include "charts.hpp"
#include "incidents.hpp"
#include "markup.hpp"
#include "terminal.hpp"

namespace report {

inline constexpr const char* page_head = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 980px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.3em; overflow-wrap: anywhere } h2 { font-size: 1.05em; margin: 1.8em 0 .5em }
h3 { font-size: .9em; margin: .6em 0 0; overflow-wrap: anywhere }
.figures { display: flex; flex-wrap: wrap; gap: .6em 2.6em } .figures b { display: block; font-size: 1.7em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(380px, 1fr)); gap: 0 2em }
table { border-collapse: collapse; width: 100% } th { text-align: left }
td, th { padding: .15em .6em .15em 0; border-bottom: 1px solid #8883; vertical-align: top }
td { overflow-wrap: anywhere } .number { text-align: right; white-space: nowrap; width: 7em }
#incidents td { border: 0 } #incidents th { padding-top: .9em; overflow-wrap: anywhere }
.label { width: 13em; white-space: nowrap; color: #888 }
i { display: inline-block; height: .8em; min-width: 1px } i.key { width: .8em; margin-right: .5em }
svg { width: 100%; font-size: 11px } text { fill: currentColor }
.axis { fill: none; stroke: #888 } .gap { stroke: Canvas } .band { fill: #4a90d933 }
.line { fill: none; stroke: #2f74c0; stroke-width: 1.5; stroke-linecap: round; stroke-linejoin: round }
.fault { stroke: CanvasText; fill: #d64545 } .fault path { stroke-dasharray: 2 2; stroke-width: .6 }
</style>
)";

inline std::string figures_of(const stint::run_summary& run) {
  const auto figure = [](const char* label, const std::string& value) {
    return fmt::format("<div><b>{}</b>{}</div>", value, label);
  };
  return "<div class='figures'>" + figure("goodput", percent(run.goodput())) +
         (run.idle_spares > 0 ? figure("with spares", percent(run.goodput_with_spares())) : "") +
         figure("MFU", percent(run.mfu)) +
         (run.bubble ? figure("pipeline bubble", percent(run.bubble)) : "") +
         figure("steps", std::to_string(run.steps)) +
         figure("repeated", std::to_string(run.repeated_steps)) +
         figure("faults", std::to_string(run.faults)) +
         figure("wall time", duration_text(run.wall_seconds)) + "</div>\n";
}

inline std::string ledger_of(const run_record& run) {
  std::string table =
      "<table id='ledger'><tr><th>Cause<th class='number'>Rank-seconds<th class='number'>Share<th>";
  const auto row = [&](const std::string& cause, double rank_seconds) {
    table += fmt::format(
        "\n<tr><td><i class='key' style='background:{0}'></i>{1}<td class='number'>{2:.2f}"
        "<td class='number'>{3}<td style='width:45%'><i style='background:{0};width:{3}'></i>",
        colour_of(cause), as_markup(label_of(cause)), rank_seconds,
        percent(run.share_of(rank_seconds)));
  };
  row("training", run.summary.productive);
  for (const auto& [cause, rank_seconds] : run.summary.badput) row(cause, rank_seconds);
  const auto& step = run.summary.mean_step;
  table += "</table>\n";
  if (step) table += "<p>A mean step has " + describe_step(*step) + ".</p>\n";
  if (const auto slow = describe_slow_steps(run.summary); !slow.empty())
    table += "<p id='slow'>Slow steps have cost " + slow + ".</p>\n";
  if (run.summary.exposed.empty()) return table;
  return table + "<p id='exposed'>Exposed communication in a mean step: " +
         as_markup(describe_exposed(run.summary)) + ".</p>\n";
}

/// The report as one HTML page, which has no script and loads nothing.
inline std::string as_page(const run_record& run) {
  auto page =
      page_head + fmt::format("<title>stint: {0}</title>\n<h1>{0}</h1>\n", as_markup(run.name));
  page += figures_of(run.summary) + "<h2>What to change first</h2>\n<ol id='advice'>";
  const auto advice = advice_on(run);
  for (const auto& each : advice) page += "<li>" + as_markup(each);
  page += advice.empty() ? "</ol><p>Nothing costs more than 0.5%.</p>\n" : "</ol>\n";
  page += "<h2>Ranks and faults</h2>\n" + timeline_chart{run}.draw();
  page += "\n<h2>Where the time went</h2>\n" + ledger_of(run) +
          "<h2>By step</h2><div class='charts'>\n";
  for (const auto& [name, samples] : run.series) {
    if (!samples.empty())
      page += "<div><h3>" + as_markup(name) + "</h3>" + line_chart(samples) + "</div>\n";
  }
  return page + "</div><h2>Incidents</h2>\n" + incidents_as_markup(run.incidents) + "</html>\n";
}

}  // namespace report
