// A libFuzzer target for each parser of topology files. STINT_FUZZ names the one to run.
#include <cstdint>
#include <cstdlib>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <stint/topology/describe.hpp>
#include <stint/topology/detail/discovery/scheduler_probe.hpp>
#include <stint/topology/files.hpp>

namespace {

using namespace stint::detail;
using namespace stint::detail::files;
namespace topology = stint::topology;

void require(bool holds) {
  if (!holds) std::abort();
}

/// Whatever is accepted can be shown, and survives a trip through JSON.
void check(const topology::cluster& whole) {
  require(!topology::as_tree(whole).empty());
  if (whole.hosts.empty()) return;
  const auto json = topology::as_json(whole);
  // Distinct names may become equal where bytes that are not UTF-8 are replaced.
  if (contains(json, "\xef\xbf\xbd")) return;
  try {
    const auto again = topology::read_text(json, "again");
    require(again.hosts.size() == whole.hosts.size());
    require(again.switches.size() == whole.switches.size());
  } catch (const stint::config_error&) {
    std::abort();
  }
}

template <fragment (*Read)(const source&)>
void fuzz_reader(const std::string& text) {
  check(merge({Read(source{"input", text})}));
}

template <fragment (*Read)(xml_file&)>
fragment read_with(const source& in) {
  xml_file xml{in};
  return Read(xml);
}

void fuzz_hostlist(const std::string& text) {
  auto names = topology::expand_hostlist(text);
  sort_unique(names);
  auto again = topology::expand_hostlist(topology::compress_hostlist(names));
  std::ranges::sort(again);
  require(again == names);
}

/// Form feeds separate the files.
void fuzz_merge(const std::string& text) {
  std::vector<fragment> files;
  for (std::string_view rest = text; !rest.empty();) {
    const auto name = std::to_string(files.size()) + ".in";
    files.push_back(read_any_format(source{name, std::string{take_until(rest, '\f')}}));
  }
  check(merge(std::move(files)));
}

void fuzz_labels(const std::string& text) {
  stint::detail::location_in_labels(text, [](const std::string& cause) {
    require(!cause.empty());
    return topology::location{};
  });
}

/// Lines are Slurm's address, its pattern and the node's name.
void fuzz_address(const std::string& text) {
  auto lines = stint::detail::separated_by('\n', text);
  lines.resize(3);
  std::vector<std::string> unknowns;
  const auto where = stint::detail::location_in_slurm({{"SLURM_TOPOLOGY_ADDR", lines[0]},
                                                       {"SLURM_TOPOLOGY_ADDR_PATTERN", lines[1]},
                                                       {"SLURMD_NODENAME", lines[2]}},
                                                      unknowns);
  for (const auto& each : where.switches) require(!each.empty() && contains(lines[0], each));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  static const std::map<std::string, void (*)(const std::string&)> targets{
      {"hostlist", fuzz_hostlist},
      {"slurm", fuzz_reader<read_slurm_conf>},
      {"yaml", fuzz_reader<slurm_yaml_reader::read>},
      {"ibnetdiscover", fuzz_reader<ibnetdiscover::read>},
      {"hwloc", fuzz_reader<read_with<hwloc_xml::read>>},
      {"nccl", fuzz_reader<read_with<nccl_xml::read>>},
      {"smi", fuzz_reader<read_with<smi_xml::read>>},
      {"kubernetes", fuzz_reader<read_json_file>},
      {"graph", fuzz_reader<read_json_file>},
      {"labels", fuzz_labels},
      {"address", fuzz_address},
      {"merge", fuzz_merge}};
  static const char* const name = std::getenv("STINT_FUZZ");
  try {
    targets.at(name != nullptr ? name : "merge")({bytes, bytes + size});
  } catch (const stint::config_error& problem) {
    require(*problem.what() != '\0');
  }
  return 0;
}
