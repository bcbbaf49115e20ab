#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// The cluster graph. Nothing in it is guessed: an empty string or optional means unknown.
namespace stint::topology {

/// Where a host stands in the cluster.
struct location {
  /// The NVLink domain that it shares with other hosts. Hosts without one share none.
  std::string nvlink_domain{};
  /// The way down the switch tree, root first. A name stands for one switch, or for several that
  /// serve the same hosts, and means the same on every host.
  std::vector<std::string> switches{};

  bool operator==(const location&) const = default;
};

struct numa_node {
  int id = 0;  ///< The operating system's.
  /// Empty for a node of memory alone. A live discovery lists only those that the process may use.
  std::vector<int> cpus{};
  std::optional<std::uint64_t> memory_bytes{};
  /// To each of the host's nodes, in their order.
  std::vector<int> distances{};

  bool operator==(const numa_node&) const = default;
};

/// Where a device is plugged in.
struct pci_place {
  std::string address{};  ///< In the form `0008:01:00.0`, in lower case.
  std::optional<int> numa_node{};
  std::vector<std::string> bridges{};  ///< The addresses of those above it, outermost first.

  bool operator==(const pci_place&) const = default;
};

/// A GPU's membership of an NVLink fabric, as its driver reports it.
struct nvlink_fabric {
  std::string cluster_uuid{};  ///< In lower case, with dashes.
  std::uint32_t clique = 0;
  bool is_complete = false;  ///< Its registration has ended, with success.
  std::optional<bool> is_healthy{};

  /// Cliques recur across racks, and a host whose NVLink ends at its edge reports a zero UUID.
  std::string domain() const {
    const bool spans_hosts =
        is_complete && cluster_uuid.find_first_not_of("0-") != std::string::npos;
    return spans_hosts ? cluster_uuid + "." + std::to_string(clique) : "";
  }

  bool operator==(const nvlink_fabric&) const = default;
};

struct gpu {
  pci_place pci{};
  std::string model{};
  std::string uuid{};
  std::optional<std::uint64_t> memory_bytes{};
  std::optional<int> compute_capability{};  ///< 103 for 10.3.
  std::optional<int> nvlinks{};             ///< Those that are up.
  std::optional<nvlink_fabric> fabric{};
  std::optional<int> module{};  ///< Its place on the board.
  std::optional<bool> has_c2c{};
  std::vector<std::string> aliases{};          ///< Such as `cuda1` and `nvml1`, in order.
  std::optional<double> nvlink_gbyte_per_s{};  ///< Over all of its links, each way.
  std::string fault{};                         ///< Why it cannot be used, if a tool has said so.

  bool operator==(const gpu&) const = default;
};

enum class link_layer : std::uint8_t { unknown, infiniband, roce, efa, ethernet };

/// One port of a network adapter.
struct nic {
  pci_place pci{};
  std::string name{};  ///< The RDMA device's if there is one, and otherwise the interface's.
  int port = 1;
  link_layer layer = link_layer::unknown;
  std::optional<bool> is_active{};
  std::optional<double> gbit_per_s{};
  std::string guid{};         ///< The port's, as 16 hexadecimal digits.
  std::string leaf_switch{};  ///< NICs of several hosts that meet at one are on one rail.

  bool operator==(const nic&) const = default;
};

struct host {
  std::string name{};
  location where{};
  std::optional<int> packages{};
  std::optional<int> cores{};
  std::optional<int> hardware_threads{};
  std::vector<numa_node> numa_nodes{};
  std::vector<gpu> gpus{};  ///< In the order of their PCI addresses.
  std::vector<nic> nics{};
  std::optional<int> nvswitches{};
  std::optional<int> tray{};
  std::optional<int> slot{};
  std::optional<std::vector<int>> imex_channels{};
  /// For each source that could not be asked, why.
  std::vector<std::string> unknowns{};
  std::vector<pci_place> unclassified{};  ///< Devices that may be GPUs, NICs or neither.
  std::string fault{};                    ///< Why none of it can be used, as when it is cordoned.

  bool operator==(const host&) const = default;
};

/// An InfiniBand or Ethernet switch, and never an NVSwitch.
struct network_switch {
  std::string name{};
  /// The switches that it has cables to, once for each cable where that is known.
  std::vector<std::string> neighbours{};
  std::optional<double> gbit_per_s{};  ///< Of the slowest of those cables.
  std::optional<bool> aggregates{};    ///< It has a SHARP aggregation node.

  bool operator==(const network_switch&) const = default;
};

struct cluster {
  std::vector<host> hosts{};  ///< In the order of their names.
  std::vector<network_switch> switches{};
  std::vector<nic> stray_nics{};   ///< On the fabric, without saying whose they are.
  std::vector<int> block_sizes{};  ///< Slurm's, in hosts.

  bool operator==(const cluster&) const = default;
};

}  // namespace stint::topology
