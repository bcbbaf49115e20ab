#pragma once

#include <string_view>

#include <stint/topology/detail/files/hwloc_xml.hpp>
#include <stint/topology/detail/files/ibnetdiscover.hpp>
#include <stint/topology/detail/files/json_files.hpp>
#include <stint/topology/detail/files/nccl_xml.hpp>
#include <stint/topology/detail/files/slurm_conf.hpp>
#include <stint/topology/detail/files/slurm_yaml.hpp>
#include <stint/topology/detail/files/smi_xml.hpp>

namespace stint::detail::files {

inline fragment read_xml(const source& in) {
  xml_file xml{in};
  const std::string_view root = xml.root().name();
  if (root == "topology") return hwloc_reader::read(xml);
  if (root == "system") return nccl_reader::read(xml);
  if (root == "nvidia_smi_log") return smi_xml::read(xml);
  xml.fail(xml.root(), quote(root) + " is not the root of hwloc's, NCCL's or nvidia-smi's XML");
}

/// Recognises a file's format by its first line of content, and calls that format's reader.
inline fragment read_by_first_line(const source& in) {
  const auto text = trimmed(in.text());
  if (text.empty()) in.fail(1, "is empty, apart from any comments");
  const auto line = text.substr(0, text.find('\n'));
  if (line.starts_with('<')) return read_xml(in);
  if (line.starts_with('{') || line.starts_with("//") || line.starts_with("/*")) {
    return json_file_reader::read(in);
  }
  if (line.starts_with('-') || line.starts_with("%YAML")) return slurm_yaml_reader::read(in);
  auto words = line;
  if (fabric::is_ignored(line) || fabric::kind_named(take_word(words)))
    return fabric_reader::read(in);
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

}  // namespace stint::detail::files
