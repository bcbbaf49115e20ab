// `stint place`: plans which GPU of a cluster gets which rank.
#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <charconv>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <stint/topology/files.hpp>
#include <stint/topology/hostlist.hpp>

#include "commands.hpp"
#include "json_output.hpp"
#include "place/picture.hpp"
#include "place/record.hpp"
#include "place/table.hpp"
#include "write_file.hpp"

namespace {

using namespace placing;
using stint::config_error;

struct place_options {
  std::vector<std::string> files;
  std::string mesh = "data=*";
  std::vector<std::string> overlays;
  int gpus_per_host = 0;
  int ranks = 0;
  int spares = 0;
  std::string confine;
  std::optional<std::string> hosts;
  std::string exclude;
  std::string previous;
  std::string hostfile;
  std::string svg;
  bool as_json = false;
};

stint::axis axis_of(const std::string& text) {
  const auto equals = text.find('=');
  if (equals != std::string::npos && equals > 0) {
    stint::axis found{text.substr(0, equals)};
    if (text.substr(equals) == "=*") return found;
    const auto* end = text.data() + text.size();
    if (std::from_chars(text.data() + equals + 1, end, found.size).ptr == end && found.size > 0)
      return found;
  }
  throw config_error{fmt::format("'{}' is not an axis; a mesh reads like data=*,tensor=4", text)};
}

std::vector<stint::axis> axes_of(const std::string& text) {
  std::vector<stint::axis> axes;
  std::vector<std::string> parts;
  boost::split(parts, text, boost::is_any_of(","));
  axes.reserve(parts.size());
  for (const auto& part : parts) axes.push_back(axis_of(boost::trim_copy(part)));
  return axes;
}

std::set<std::string> known_hosts(const std::string& list, const stint::topology::cluster& whole) {
  const auto listed = stint::topology::expand_hostlist(list);
  std::set<std::string> names{listed.begin(), listed.end()};
  auto unknown = names;
  for (const auto& each : whole.hosts) unknown.erase(each.name);
  if (unknown.empty()) return names;
  throw config_error{
      fmt::format("the files have no host {}; stint topo lists those that they have",
                  stint::topology::compress_hostlist({unknown.begin(), unknown.end()}))};
}

void note_unusable(const std::string& what, const std::string& fault) {
  fmt::print(stderr, "stint: {}\n", stint::printable(what + " gets no rank: " + fault));
}

std::vector<slot> slots_of(const place_options& options) {
  const auto whole = stint::topology::read_files(options.files);
  const auto included = known_hosts(options.hosts.value_or(""), whole);
  const auto excluded = known_hosts(options.exclude, whole);
  std::vector<slot> slots;
  for (const auto& each : whole.hosts) {
    if (excluded.contains(each.name) || (options.hosts && !included.contains(each.name))) continue;
    if (!each.fault.empty()) {
      note_unusable(each.name, each.fault);
      continue;
    }
    const int listed =
        each.gpus.empty() ? options.gpus_per_host : static_cast<int>(each.gpus.size());
    if (listed == 0) {
      throw config_error{fmt::format(
          "the files list no GPU of {}; give --gpus-per-host, or --exclude it", each.name)};
    }
    const auto most = slots.size() + (options.gpus_per_host > 0 ? options.gpus_per_host : listed);
    for (int index = 0; index < listed && slots.size() < most; ++index) {
      const auto fault = each.gpus.empty() ? "" : each.gpus[index].fault;
      fault.empty() ? slots.push_back({each.name, each.where, index})
                    : note_unusable(fmt::format("GPU {} of {}", index, each.name), fault);
    }
  }
  return slots;
}

request request_of(const place_options& options, std::vector<slot>& slots) {
  request wanted{.axes = axes_of(options.mesh), .ranks = options.ranks, .spares = options.spares};
  for (const auto& each : options.overlays) wanted.overlays.push_back(axes_of(each));
  if (!options.previous.empty()) wanted.spares = 0;  // After a fault they are there to be used.
  if (!options.previous.empty()) read_previous(options.previous, slots, wanted);
  if (!options.confine.empty()) {
    wanted.confined = least_confinement(wanted, options.confine);
  } else if (options.previous.empty()) {
    wanted.confined = confinement(slots, wanted);
  }
  // After a fault the spares are there to replace ranks, not to add some.
  if (wanted.ranks == 0) wanted.ranks = std::min(wanted.previous_size, world_size(slots, wanted));
  return wanted;
}

std::string hostfile_of(const plan& chosen) {
  std::string lines;
  for (const int each : chosen.placed.ranks)
    lines += stint::printable(chosen.slots[each].host) + '\n';
  return lines;
}

void run_place(const place_options& options) {
  auto slots = slots_of(options);
  auto wanted = request_of(options, slots);
  const plan chosen{std::move(slots), std::move(wanted)};
  if (!options.hostfile.empty()) write_file(options.hostfile, hostfile_of(chosen));
  if (!options.svg.empty()) write_file(options.svg, picture::of(chosen));
  options.as_json ? print_json(json_of(chosen)) : print_table(chosen);
}

}  // namespace

void add_place_command(CLI::App& app) {
  auto* command = app.add_subcommand("place", "Place the ranks of a mesh on a cluster");
  const auto given = std::make_shared<place_options>();
  const auto option = [&](const char* name, auto& value, const char* type, const char* help) {
    return command->add_option(name, value, help)->type_name(type);
  };
  constexpr int most = 1 << 30;
  option("FILE", given->files, "", "Topology files, or a model such as gb200-nvl72:8")->required();
  option("--mesh", given->mesh, "AXES", "Outermost first, with * for the elastic one")
      ->capture_default_str();
  option("--overlay", given->overlays, "AXES", "A further mesh of the same ranks")
      ->allow_extra_args(false);
  option("--gpus-per-host", given->gpus_per_host, "G", "Default: those that the files list")
      ->check(CLI::Range(1, 128));
  option("--ranks", given->ranks, "N", "Default: as many as fit")->check(CLI::Range(1, most));
  option("--spares", given->spares, "N", "GPUs to keep spare in the ranks' domains")
      ->check(CLI::Range(0, most));
  option("--confine", given->confine, "AXIS|none",
         "The outermost axis to keep in an NVLink domain");
  option("--hosts", given->hosts, "HOSTLIST", "Use only these hosts");
  option("--exclude", given->exclude, "HOSTLIST", "Leave out these hosts");
  option("--previous", given->previous, "JSON", "Move the fewest ranks from this output of --json");
  option("--hostfile", given->hostfile, "FILE", "Write one for srun --distribution=arbitrary");
  option("--svg", given->svg, "FILE", "Draw the racks, coloured by group");
  command->add_flag("--json", given->as_json, "Print one JSON value");
  command->callback([given] { run_place(*given); });
}
