#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/files/hwloc_xml.hpp>
#include <stint/topology/detail/files/ibnetdiscover.hpp>
#include <stint/topology/detail/files/json_files.hpp>
#include <stint/topology/detail/files/merge/merge.hpp>
#include <stint/topology/detail/files/nccl_xml.hpp>
#include <stint/topology/detail/files/slurm_conf.hpp>
#include <stint/topology/detail/files/slurm_yaml.hpp>
#include <stint/topology/detail/files/smi_xml.hpp>
#include <stint/topology/files.hpp>
#include <stint/topology/hostlist.hpp>
#include <stint/topology/models.hpp>

// Finds what each argument stands for and which format it has, and calls that format's reader.
namespace stint::detail::files {

inline fragment read_xml(const source& in) {
  xml_file xml{in};
  const std::string_view root = xml.root().name();
  if (root == "topology") return hwloc_xml::read(xml);
  if (root == "system") return nccl_xml::read(xml);
  if (root == "nvidia_smi_log") return smi_xml::read(xml);
  xml.fail(xml.root(), quote(root) + " is not the root of hwloc's, NCCL's or nvidia-smi's XML");
}

/// Refuses what a known tool prints without the flags that stint needs, and names those.
inline void refuse_other_output_form(const source& in, std::string_view text) {
  struct form {
    std::string_view start;
    std::string_view within;  ///< The first lines have this too.
    const char* command;
  };
  constexpr auto kubectl = "kubectl get nodes -o json";
  constexpr auto smi = "nvidia-smi -q -x";
  constexpr auto fabric = "ibnetdiscover, without -p or -l";
  static constexpr std::array<form, 13> forms{{{"apiVersion:", "", kubectl},
                                               {"NAME ", " STATUS ", kubectl},
                                               {"Name: ", "Roles:", kubectl},
                                               {"=====", "NVSMI LOG", smi},
                                               {"", "| NVIDIA-SMI ", smi},
                                               {"GPU0", "CPU Affinity", smi},
                                               {"GPU 0: ", "", smi},
                                               {"Machine (", "", "lstopo --of xml"},
                                               {"CA", " 0x", fabric},
                                               {"SW ", " 0x", fabric},
                                               {"Switch: ", "", fabric},
                                               {"Switch", " ports ", fabric},
                                               {"NodeName=", "", "scontrol show topology"}}};
  for (const auto& [start, within, command] : forms) {
    if (!text.starts_with(start) || !contains(text.substr(0, 1000), within)) continue;
    in.fail_at(text, std::string{"is a form of output that stint does not read; use "} + command);
  }
}

/// Recognises a file's format by its first line of content, and calls that format's reader.
inline fragment read_by_first_line(const source& in) {
  const auto text = trimmed(in.text());
  if (text.empty()) in.fail(1, "is empty, apart from any comments");
  const auto line = text.substr(0, text.find('\n'));
  if (line.starts_with('<')) return read_xml(in);
  if (line.starts_with('{') || line.starts_with("//") || line.starts_with("/*")) {
    return read_json_file(in);
  }
  if (line.starts_with('-') || line.starts_with("%YAML")) return slurm_yaml_reader::read(in);
  refuse_other_output_form(in, text);
  auto words = line;
  if (ibnetdiscover::is_ignored(line) || ibnetdiscover::kind_named(take_word(words)))
    return ibnetdiscover::read(in);
  if (contains(line, "=") && !line.starts_with('=')) return read_slurm_conf(in);
  if (line.starts_with('[')) return slurm_yaml_reader::read(in);
  in.fail_at(line, quote(line) +
                       " starts no known format; expected XML from lstopo, NCCL or nvidia-smi -q "
                       "-x, Slurm's topology.conf or topology.yaml, or the output of scontrol show "
                       "topology, ibnetdiscover, kubectl get nodes -o json or stint topo --json");
}

inline fragment read_any_format(const source& in) {
  auto file = read_by_first_line(in);
  const auto& content = file.content;
  if (content.hosts.empty() && content.switches.empty() && content.stray_nics.empty()) {
    in.fail_at(trimmed(in.text()), "describes no host and no switch");
  }
  return file;
}

inline std::optional<topology::cluster> model_named(const std::string& argument) {
  std::string_view count = argument;
  const auto name = lowered(take_until(count, ':'));
  if (name != "gb200-nvl72" && name != "gb300-nvl72") return std::nullopt;
  const auto racks = contains(argument, ":") ? integer_in<int>(count) : 1;
  if (!racks) {
    throw config_error{fmt::format("{} is not a number of racks, as in {}:8", quote(count), name)};
  }
  return name == "gb200-nvl72" ? topology::gb200_nvl72(*racks) : topology::gb300_nvl72(*racks);
}

inline fragment read_file(const std::string& path) {
  return read_any_format(source{path, bytes_of_file(path)});
}

/// A file that exists is read, whatever else its name could mean.
inline fragment read_argument(const std::string& argument) {
  if (::access(argument.c_str(), F_OK) == 0) return read_file(argument);
  if (auto model = model_named(argument)) return {argument, origin::graph, std::move(*model)};
  std::string_view path = argument;
  const auto owners = take_until(path, '=');
  if (path.empty() || contains(owners, "/")) return read_file(argument);
  auto file = read_file(std::string{path});
  file.owners = topology::expand_hostlist(owners);
  sort_unique(file.owners);
  if (file.owners.empty() || file.content.hosts.size() != 1) {
    throw config_error{fmt::format(
        "{}: HOST=FILE takes at least one name and a file of one host; here are {} and {}",
        argument, file.owners.size(), file.content.hosts.size())};
  }
  return file;
}

}  // namespace stint::detail::files

namespace stint::topology {

STINT_INLINE cluster read_files(const std::vector<std::string>& paths) {
  auto distinct = paths;
  detail::sort_unique(distinct);
  std::vector<detail::files::fragment> files;
  files.reserve(distinct.size());
  for (const auto& each : distinct) files.push_back(detail::files::read_argument(each));
  return detail::files::merge(std::move(files));
}

STINT_INLINE cluster read_text(std::string_view text, const std::string& name) {
  using namespace detail::files;
  limit_size(name, text.size(), max_file_mebibytes, "a file");
  std::vector<fragment> files;
  files.push_back(read_any_format(source{name, std::string{text}}));
  return merge(std::move(files));
}

}  // namespace stint::topology
