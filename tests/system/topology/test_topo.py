"""stint topo, and the facts of real captures."""

import json
import socket
from collections import Counter

import pytest

from public_data import TOPOLOGIES, needs_topologies
from stint_job import ROOT
from support import stint, stint_json

SAMPLES = ROOT / "tests/topology_files"
MIB = 1 << 20


def captured(*names):
    if not TOPOLOGIES.is_dir():
        pytest.skip(needs_topologies.kwargs["reason"])
    return stint_json("topo", *(TOPOLOGIES / name for name in names))


def only_host(name):
    (host,) = captured(name)["hosts"]
    return host


def column(rows, key):
    return [row[key] for row in rows]


def tally(rows, key):
    return Counter(column(rows, key))


def processors(host):
    return host["packages"], host["cores"], host["hardware_threads"], len(host["numa_nodes"])


def bridges(host):
    return {bridge for device in host["gpus"] + host["nics"] for bridge in device["bridges"]}


def test_the_json_has_a_summary_and_reads_back(tmp_path):
    whole = stint_json("topo", SAMPLES / "topology.yaml", SAMPLES / "nccl.xml")
    assert whole["summary"] == {
        "hosts": 4,
        "gpus": 8,
        "nics": 8,
        "switches": 3,
        "nvlink_domains": 2,
    }
    assert whole["hosts"][3]["nvlink_domain"] == "rack2"
    assert whole["hosts"][3]["gpus"][0]["model"] is None
    (tmp_path / "saved").write_text(json.dumps(whole, indent=2))
    assert stint_json("topo", tmp_path / "saved") == whole


def test_the_tree_shows_what_is_unknown():
    assert stint("topo", SAMPLES / "block.conf").stdout == (
        "4 hosts, 0 GPUs, 0 NICs, 0 switches, 2 NVLink domains\n"
        "└─ switch unknown: 4 hosts\n"
        "   ├─ NVLink domain rack1: 2 hosts, n[1-2]\n"
        "   └─ NVLink domain rack2: 2 hosts, n[3-4]\n"
        "\nhardware of n[1-4]\n"
        "└─ unknown\n"
    )


def test_a_hostlist_on_the_command_line_is_one_argument():
    whole = stint_json("topo", f"a[1,3],b={SAMPLES}/smi.xml", f"[7,8]={SAMPLES}/smi.xml")
    assert column(whole["hosts"], "name") == ["7", "8", "a1", "a3", "b"]


def test_without_files_it_shows_this_host(tmp_path):
    whole = stint_json("topo")
    (host,) = whole["hosts"]
    assert host["name"].split(".")[0] == socket.gethostname().split(".")[0]
    assert any(column(host["numa_nodes"], "cpus"))
    (tmp_path / "saved").write_text(json.dumps(whole))
    assert stint_json("topo", tmp_path / "saved") == whole


def test_a_broken_file_is_bad_input(tmp_path):
    path = tmp_path / "topology.conf"
    path.write_text("SwitchName=a Nodes=n1\nSwitchName=b Nodes=n[3-2]\n")
    done = stint("topo", "--json", path)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{path}:2: the hostlist 'n[3-2]' has the range 3-2" in done.stderr


def test_hwloc_of_a_dgx2():
    host = only_host("hwloc/dgx2-nvswitch.v2.xml")
    assert processors(host) == (2, 4, 4, 2)
    assert tally(host["gpus"], "numa_node") == {0: 8, 1: 8}
    assert column(host["gpus"], "aliases") == [[f"nvml{i}"] for i in range(16)]
    assert all("V100" in model for model in column(host["gpus"], "model"))
    assert tally(host["gpus"], "nvlink_gbyte_per_s") == {150: 16}
    assert (host["nics"], host["nvswitches"]) == ([], 12)


def test_hwloc_of_a_power8():
    host = only_host("hwloc/power8-nvlink.v2.xml")
    assert processors(host) == (2, 8, 16, 2)
    assert column(host["gpus"], "numa_node") == [0, 0, 1, 1]
    for i, gpu in enumerate(host["gpus"]):
        assert {f"cuda{i}", f"nvml{i}"} <= set(gpu["aliases"])
        assert "P100" in gpu["model"]
        assert gpu["nvlink_gbyte_per_s"] == 80
    assert host["nics"] == []


def test_hwloc_version_3():
    host = only_host("hwloc/dgx-spark-gb10.v3.xml")
    assert processors(host) == (1, 20, 20, 1)
    assert (host["name"], host["gpus"], host["nics"]) == ("cfarm107", [], [])


def test_hwloc_of_four_h100():
    host = only_host("hwloc/llnl-matrix-h100.xml")
    assert processors(host) == (2, 112, 224, 8)
    gpus = [(gpu["aliases"][0], gpu["numa_node"]) for gpu in host["gpus"]]
    assert gpus == [("cuda0", 3), ("cuda1", 1), ("cuda2", 7), ("cuda3", 5)]
    assert tally(host["gpus"], "model") == {"NVIDIA H100 80GB HBM3": 4}
    assert tally(host["gpus"], "nvlink_gbyte_per_s") == {450: 4}
    assert tally(host["nics"], "layer") == {"infiniband": 2, "ethernet": 6}
    verbs = [nic["name"] for nic in host["nics"] if nic["layer"] == "infiniband"]
    assert verbs == ["mlx5_0", "mlx5_1"]


@pytest.mark.parametrize(
    ("name", "model", "layers"),
    [
        ("aws-p6-b200", "B200", {"efa": 8, "ethernet": 8, "infiniband": 2}),
        ("aws-p4d-a100", "A100", {"efa": 4, "ethernet": 4}),
    ],
)
def test_hwloc_without_cores(name, model, layers):
    host = only_host(f"hwloc/{name}.xml")
    assert processors(host) == (2, None, None, 2)
    assert all(column(host["numa_nodes"], "cpus"))
    assert tally(host["gpus"], "numa_node") == {0: 4, 1: 4}
    assert all(model in each for each in column(host["gpus"], "model"))
    assert tally(host["nics"], "layer") == layers
    for nic in host["nics"]:
        assert nic["name"].startswith("rdmap") == (nic["layer"] == "efa")
        assert nic["layer"] != "infiniband" or (nic["is_active"], nic["guid"]) == (None, None)


@pytest.mark.parametrize(
    ("name", "nodes", "bridge_count", "gpus", "nics"),
    [
        ("azure-ndv5", 2, 8, {(None, None): 8}, {("infiniband", None): 8}),
        ("azure-ncv4", 4, 0, {(80, 12): 4}, {("unknown", 100): 1}),
        ("aws-p4d", 2, 4, {(None, None): 8}, {("efa", None): 4}),
        ("aws-g5", 2, 0, {}, {}),
        ("oci-h100", 2, 24, {(90, 18): 8}, {("roce", 180): 16}),
    ],
)
def test_nccl_xml(name, nodes, bridge_count, gpus, nics):
    host = only_host(f"nccl-xml/{name}.xml")
    assert (len(host["numa_nodes"]), len(bridges(host))) == (nodes, bridge_count)
    assert Counter((gpu["compute_capability"], gpu["nvlinks"]) for gpu in host["gpus"]) == gpus
    assert Counter((nic["layer"], nic["gbit_per_s"]) for nic in host["nics"]) == nics
    assert tally(host["unclassified"], "numa_node") == ({0: 4, 1: 5} if name == "aws-g5" else {})
    assert host["nvswitches"] == (4 if name == "oci-h100" else None)
    assert name != "oci-h100" or len(tally(host["nics"], "pci")) == 8


@pytest.mark.parametrize(
    ("name", "mebibytes", "clique", "place"),
    [("GB200", 189471, 2, (4, 14)), ("GB300", 284208, 32766, (15, 25))],
)
def test_smi_of_a_tray(name, mebibytes, clique, place):
    host = only_host(f"smi-query/{name.lower()}.xml")
    uuid = "00000001-0000-0000-0000-000000000001"
    fabric = {"cluster_uuid": uuid, "clique": clique, "is_complete": True, "is_healthy": True}
    assert host["nvlink_domain"] == f"{uuid}.{clique}"
    assert (host["tray"], host["slot"]) == place
    assert column(host["gpus"], "module") == [2, 1, 4, 3]
    for gpu in host["gpus"]:
        assert (gpu["model"], gpu["memory_bytes"]) == (f"NVIDIA {name}", mebibytes * MIB)
        assert (gpu["fabric"], gpu["has_c2c"]) == (fabric, True)


def test_two_trays_with_one_uuid_are_two_hosts_in_two_domains():
    whole = captured("smi-query/gb200.xml", "smi-query/gb300.xml")
    assert whole["summary"] == {
        "hosts": 2,
        "gpus": 8,
        "nics": 0,
        "switches": 0,
        "nvlink_domains": 2,
    }
    domains = [gpu["pci"][:4] for gpu in whole["hosts"][1]["gpus"]]
    assert domains == ["0008", "0009", "0018", "0019"]


def test_smi_without_a_domain():
    h100, a100 = only_host("smi-query/h100.xml"), only_host("smi-query/a100.xml")
    assert (h100["nvlink_domain"], a100["nvlink_domain"]) == (None, None)
    assert tally(h100["gpus"], "model") == {"NVIDIA H100 80GB HBM3": 8}
    assert tally(h100["gpus"], "memory_bytes") == {81559 * MIB: 8}
    for fabric in column(h100["gpus"], "fabric"):
        assert (fabric["is_complete"], fabric["clique"]) == (True, 0)
        assert set(fabric["cluster_uuid"]) == {"0", "-"}
    (gpu,) = a100["gpus"]
    assert (gpu["model"], gpu["memory_bytes"]) == ("NVIDIA A100-SXM4-40GB", 40960 * MIB)
    assert gpu["fabric"] is None


def test_smi_of_a_degraded_fabric():
    host = only_host("smi-query/gb200-fabric-degraded.mock.xml")
    assert host["nvlink_domain"] == "00000000-0000-0000-0000-000000000001.0"
    assert [gpu["fabric"]["is_healthy"] for gpu in host["gpus"]] == [True, False]


def test_ibnetdiscover_of_eight_racks():
    whole = captured("ibnetdiscover/topograph-example.out")
    switches, strays = whole["switches"], whole["stray_nics"]
    assert Counter(each["name"].split("-")[2] for each in switches) == {"IBLEAF": 31, "IBSPINE": 9}
    assert sum(map(len, column(switches, "neighbours"))) == 2 * 532
    assert tally(switches, "gbit_per_s") == {400: 40}
    assert tally(switches, "aggregates") == {True: 40}

    dgx = [host for host in whole["hosts"] if "dgx" in host["name"]]
    assert Counter(len(host["nics"]) for host in dgx) == {4: 109, 3: 10}
    assert {host["name"] for host in whole["hosts"] if host not in dgx} == {
        "B11-P1-CUFM-02",
        "ubuntu",
    }
    assert Counter(nic["name"] is None for nic in strays) == {True: 69, False: 3}
    nics = strays + [nic for host in whole["hosts"] for nic in host["nics"]]
    assert tally(nics, "gbit_per_s") == {400: 582 - 40}
    assert all("IBLEAF" in leaf for leaf in column(nics, "leaf_switch"))
    assert {nic["name"][:4] for host in dgx for nic in host["nics"]} == {"mlx5", "HCA-"}

    # A host's name has its rack, and each rack has its own leaves.
    places = {(host["name"].split("-")[3], *host["switches"]) for host in dgx}
    assert [len(set(each)) for each in zip(*places, strict=True)] == [8, 1, 8]
    assert len(places) == 8


def test_ibnetdiscover_of_a_host_without_cables():
    whole = captured("ibnetdiscover/topograph-bad.out")
    (host,) = whole["hosts"]
    assert (host["name"], whole["switches"]) == ("dgx-gb200-n01-c1", [])
    assert column(host["nics"], "leaf_switch") == [None]


@pytest.mark.parametrize(
    ("name", "blocks", "size", "block_sizes"),
    [("4x18", 4, 18, [1]), ("topograph", 12, 8, [8, 16, 32])],
)
def test_slurm_blocks(name, blocks, size, block_sizes):
    whole = captured(f"slurm/block-{name}.conf")
    assert list(tally(whole["hosts"], "nvlink_domain").values()) == [size] * blocks
    assert (whole["summary"]["nvlink_domains"], whole["summary"]["switches"]) == (blocks, 0)
    assert whole["block_sizes"] == block_sizes
    if name == "4x18":
        turns = {(int(h["name"].split("-")[2]) % 4, h["nvlink_domain"]) for h in whole["hosts"]}
        assert len(turns) == 4


def test_slurm_tree():
    whole = captured("slurm/tree-azure.conf")
    assert whole["summary"]["switches"] == 6
    assert Counter(map(tuple, column(whole["hosts"], "switches"))) == {
        ("sw05", f"sw0{leaf}"): hosts for leaf, hosts in enumerate([3, 6, 3, 2, 2])
    }


def test_slurm_tree_with_cycles():
    whole = captured("slurm/tree-sharp-guids.conf")
    assert (whole["summary"]["switches"], whole["summary"]["hosts"]) == (49, 128)
    levels = [set(each) for each in zip(*column(whole["hosts"], "switches"), strict=True)]
    assert (levels[0], len(levels[1]), len(levels[2])) == ({"ibsw47"}, 8, 40)
