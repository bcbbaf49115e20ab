// `stint topo`: shows the topology of this host, or that in files.
#include <fmt/core.h>

#include <memory>
#include <string>
#include <vector>

#include <stint/core/printable.hpp>
#include <stint/topology/describe.hpp>
#include <stint/topology/discovery.hpp>
#include <stint/topology/files.hpp>
#include <stint/topology/switches.hpp>

#include "commands.hpp"

namespace {

stint::topology::cluster this_host() {
  stint::topology::cluster whole{{stint::topology::discover()}};
  whole.switches = stint::topology::switches_on_paths(whole.hosts);
  return whole;
}

void show(const std::vector<std::string>& files, bool as_json) {
  const auto whole = files.empty() ? this_host() : stint::topology::read_files(files);
  if (as_json) {
    fmt::print("{}\n", stint::topology::as_json(whole));
  } else {
    fmt::print("{}", stint::printable(stint::topology::as_tree(whole), "\n"));
  }
}

}  // namespace

void add_topo_command(CLI::App& app) {
  auto* command = app.add_subcommand("topo", "Show the topology of this host, or that in files");
  const auto files = std::make_shared<std::vector<std::string>>();
  command->add_option("FILE", *files, "A file, HOSTLIST=FILE, or a model such as gb200-nvl72:8");
  const auto* as_json = command->add_flag("--json")->description("Print one JSON value");
  command->footer(
      "Files are recognised by content and merged: XML from lstopo, NCCL or nvidia-smi -q -x;\n"
      "Slurm's topology.conf and topology.yaml; the output of scontrol show topology,\n"
      "ibnetdiscover, kubectl get nodes -o json and stint topo --json.");
  command->callback([=] { show(*files, as_json->count() > 0); });
}
