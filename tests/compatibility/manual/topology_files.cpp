// Frozen: the component stint::topology_files, as the manual of release 0.1 shows it.
#include <stint/topology/describe.hpp>
#include <stint/topology/files.hpp>

#include "gives.hpp"

namespace topology = stint::topology;

inline void read_a_cluster() {
  const topology::cluster cluster = topology::read_files({"topology.yaml", "n[1-4]=nccl.xml"});
  gives<topology::cluster>(topology::read_text(topology::as_json(cluster), "graph.json"));
  gives<std::string>(topology::as_tree(cluster));
  gives<std::vector<std::string>>(cluster.hosts.at(0).where.switches);
  gives<std::string>(cluster.stray_nics.at(0).leaf_switch);
}
