"""Discovery and binding: on this machine, on hwloc's descriptions of others, and with a double of
NVML."""

import json
import os
import socket
import xml.etree.ElementTree as ET
from collections import Counter
from pathlib import Path

import pytest

from probe import each, probe, unknown
from public_data import TOPOLOGIES, needs_topologies
from stint_job import BUILD, ROOT

SUPERCHIP = ROOT / "tests/topology/superchip.hwloc.xml"
QUERY = ROOT / "tests/topology/superchip.smi.xml"
UUID = "0123abcd-4567-89ef-0a1b-2c3d4e5f6071"
DOMAIN = f"{UUID}.32766"
BLOCK = {"SLURM_TOPOLOGY_ADDR": "rack7.n1", "SLURM_TOPOLOGY_ADDR_PATTERN": "block.node"}
CPUS = sorted(os.sched_getaffinity(0))

needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="there is only one CPU")


def with_driver(query, *arguments, driver="current", **variables):
    variables.setdefault("HWLOC_XMLFILE", SUPERCHIP)
    library = BUILD / "nvml" / driver
    return probe(*arguments, LD_LIBRARY_PATH=library, NVML_DOUBLE_FILE=query, **variables)


def with_capture(name, *arguments):
    query = TOPOLOGIES / "smi-query" / name
    return with_driver(query, *arguments, HWLOC_SYNTHETIC="pu:1")


def described(path, *arguments, **variables):
    """With a driver that is not loaded, whatever this machine has."""
    return with_driver(Path("absent"), *arguments, HWLOC_XMLFILE=path, **variables)


def loadable(name, folder):
    """The AWS captures have lost their CPUs and gained comments, and hwloc takes neither."""
    capture = TOPOLOGIES / f"hwloc/{name}.xml"
    tree = ET.parse(capture)
    if tree.find(".//object[@type='PU']") is not None:
        return capture
    for package in tree.findall(".//object[@type='Package']"):
        words = [int(word or "0", 16) for word in reversed(package.get("cpuset").split(","))]
        nodes = {key: package.get(key) for key in ("nodeset", "complete_nodeset")}
        for cpu in (n for n in range(32 * len(words)) if words[n // 32] >> n % 32 & 1):
            mask = f"{1 << cpu % 32:#x}" + ",0x0" * (cpu // 32)
            place = {"os_index": str(cpu), "cpuset": mask, "complete_cpuset": mask}
            ET.SubElement(package, "object", {"type": "PU", **place, **nodes})
    tree.write(folder / "whole.xml")
    return folder / "whole.xml"


@pytest.fixture
def edited(tmp_path):
    def edit(*changes):
        """The query, with the first match of each (old, new) replaced."""
        text = QUERY.read_text()
        for old, new in changes:
            assert old in text
            text = text.replace(old, new, 1)
        (tmp_path / "query.xml").write_text(text)
        return tmp_path / "query.xml"

    return edit


def test_this_machine_is_as_the_kernel_tells_it():
    host = probe()
    assert host["name"] == socket.gethostname()
    assert host["threads"] == os.cpu_count()
    assert sorted(cpu for node in host["nodes"] for cpu in node["cpus"]) == CPUS
    devices = Path("/sys/bus/pci/devices").glob("*")
    adapters = {path.name for path in devices if (path / "class").read_text().startswith("0x02")}
    assert adapters <= set(each(host["nics"], "address"))
    assert unknown(host, "hwloc") == ""
    assert host["switches"] == []
    assert "STINT_SWITCHES" in unknown(host, "switches")


def test_libraries_that_do_not_load_are_unknowns(tmp_path):
    for name in ("libibverbs.so.1", "libnvidia-ml.so.1"):
        (tmp_path / name).write_text("no library")
    host = probe(LD_LIBRARY_PATH=tmp_path)
    assert "libibverbs.so.1" in unknown(host, "libibverbs")
    assert "libnvidia-ml.so.1" in unknown(host, "NVML")
    assert host["imex"] is None
    assert host["threads"] == os.cpu_count()


@needs_topologies
@pytest.mark.parametrize(
    ("name", "counts", "gpu_nodes", "layers"),
    [
        ("dgx2-nvswitch.v2", (2, 4, 2, 11), {0: 8, 1: 8}, {}),
        ("power8-nvlink.v2", (2, 8, 2, None), {0: 2, 1: 2}, {}),
        (
            "llnl-matrix-h100",
            (2, 112, 8, None),
            {1: 1, 3: 1, 5: 1, 7: 1},
            {"infiniband": 2, "ethernet": 6},
        ),
        (
            "aws-p6-b200",
            (2, None, 2, None),
            {0: 4, 1: 4},
            {"efa": 8, "ethernet": 8, "infiniband": 2},
        ),
        ("aws-p4d-a100", (2, None, 2, None), {0: 4, 1: 4}, {"efa": 4, "ethernet": 4}),
    ],
)
def test_hwloc_captures_yield_their_facts(tmp_path, name, counts, gpu_nodes, layers):
    host = described(loadable(name, tmp_path))
    assert (host["packages"], host["cores"], len(host["nodes"]), host["nvswitches"]) == counts
    assert Counter(each(host["gpus"], "node")) == gpu_nodes
    assert Counter(each(host["nics"], "layer")) == layers


@needs_topologies
@pytest.mark.parametrize(
    ("name", "nics"),
    [
        ("llnl-matrix-h100", ["mlx5_0"] * 2 + ["mlx5_1"] * 2),
        ("aws-p6-b200", [f"rdmap{bus}s0" for bus in (79, 80, 96, 97, 113, 114, 132, 133)]),
        ("aws-p4d-a100", [f"rdmap{bus}s27" for bus in (16, 16, 32, 32, 144, 144, 160, 160)]),
    ],
)
def test_on_captured_hosts_each_rank_gets_its_gpu_and_what_is_near_it(tmp_path, name, nics):
    host = described(loadable(name, tmp_path), len(nics))
    assert each(host["ranks"], "gpu") == each(host["gpus"], "address")
    assert each(host["ranks"], "nics") == [[nic] for nic in nics]
    assert each(host["ranks"], "memory_node") == each(host["gpus"], "node")


def test_a_description_that_hwloc_refuses_leaves_the_other_sources(tmp_path):
    future = tmp_path / "future.xml"
    future.write_text(SUPERCHIP.read_text().replace('version="2.0"', 'version="9.0"'))
    host = with_driver(QUERY, 2, HWLOC_XMLFILE=future)
    assert "future.xml" in unknown(host, "hwloc")
    assert (host["cores"], host["nodes"], host["domain"]) == (None, [], DOMAIN)
    assert each(host["ranks"], "gpu") == ["0008:01:00.0", "0018:01:00.0"]
    assert each(host["ranks"], "cpus") == [[], []]


def test_memory_without_cpus_and_a_nic_without_a_node():
    host = described(SUPERCHIP, 2)
    assert each(host["nodes"], "cpus") == [[0, 1], [2, 3], [], []]
    assert host["nodes"][3]["distances"] == [120, 80, 255, 10]
    assert each(host["gpus"], "node") == [0, 3]
    assert each(host["nics"], "node") == [0, None]
    assert each(host["ranks"], "cpus") == [[0, 1], [2, 3]]
    assert each(host["ranks"], "memory_node") == [0, 1]
    assert each(host["ranks"], "nics") == [["ibp3s0"], ["ibP16p3s0"]]


def test_a_synthetic_host_spreads_its_ranks():
    host = probe(4, HWLOC_SYNTHETIC="package:2 numa:1 core:2 pu:2", CUDA_VISIBLE_DEVICES="")
    assert (host["packages"], host["cores"], host["threads"]) == (2, 4, 8)
    assert each(host["ranks"], "cpus") == [[0, 1, 2, 3]] * 2 + [[4, 5, 6, 7]] * 2


def bound(rank, cpus):
    """Two real CPUs, each of which hwloc takes for a NUMA node."""
    return probe(
        2,
        rank,
        under=("/usr/bin/taskset", "-c", ",".join(map(str, cpus))),
        HWLOC_SYNTHETIC=f"numa:2 pu:1(indexes={CPUS[0]},{CPUS[1]})",
        HWLOC_THISSYSTEM=1,
        CUDA_VISIBLE_DEVICES="",
    )


@needs_two_cpus
@pytest.mark.parametrize("rank", [0, 1])
def test_binding_moves_present_and_later_threads(rank):
    assert each(bound(rank, CPUS[:2])["applied"].values(), "cpus") == [[CPUS[rank]]] * 3


@needs_two_cpus
def test_binding_stays_within_taskset():
    host = bound(0, [CPUS[1]])
    assert each(host["nodes"], "cpus") == [[], [CPUS[1]]]
    assert each(host["applied"].values(), "cpus") == [[CPUS[1]]] * 3


def test_the_driver_describes_each_gpu():
    host = with_driver(QUERY, 2)
    assert host["gpus"][1] == {
        **{"address": "0018:01:00.0", "node": 3, "bridges": [], "model": "NVIDIA GB300"},
        **{"uuid": "GPU-bbbb2222-0000-0000-0000-000000000000", "memory": 1 << 30},
        **{"capability": 103, "nvlinks": 16, "module": 1, "c2c": True},
        **{"clique": 32766, "complete": True, "healthy": True},
    }
    assert (host["domain"], host["tray"], host["slot"]) == (DOMAIN, 11, 21)
    assert unknown(host, "NVML") == ""
    has_channels = any(Path("/dev/nvidia-caps-imex-channels").glob("channel*"))
    assert bool(host["imex"]) == has_channels
    assert "NCCL_MNNVL_ENABLE" not in host["ranks"][0]["nccl"]


@needs_topologies
@pytest.mark.parametrize(
    ("name", "model", "mib", "count", "domain", "tray", "slot"),
    [
        ("gb200", "GB200", 189471, 4, "00000001-0000-0000-0000-000000000001.2", 4, 14),
        ("gb300", "GB300", 284208, 4, "00000001-0000-0000-0000-000000000001.32766", 15, 25),
        ("h100", "H100 80GB HBM3", 81559, 8, "", None, None),
        ("a100", "A100-SXM4-40GB", 40960, 1, "", None, None),
    ],
)
def test_driver_captures_yield_their_facts(name, model, mib, count, domain, tray, slot):
    host = with_capture(f"{name}.xml")
    assert each(host["gpus"], "model") == [f"NVIDIA {model}"] * count
    assert each(host["gpus"], "memory") == [mib << 20] * count
    assert (host["domain"], host["tray"], host["slot"]) == (domain, tray, slot)
    assert unknown(host, "NVML") == ""


@needs_topologies
def test_driver_captures_tell_modules_addresses_and_health():
    gpus = with_capture("gb200.xml")["gpus"]
    assert each(gpus, "module") == [2, 1, 4, 3]
    assert all(each(gpus, "c2c") + each(gpus, "healthy"))
    addresses = each(with_capture("gb300.xml")["gpus"], "address")
    assert addresses == [f"{domain}:06:00.0" for domain in ("0008", "0009", "0018", "0019")]
    assert each(with_capture("gb200-fabric-degraded.mock.xml")["gpus"], "healthy") == [True, False]
    assert each(with_capture("h100.xml")["gpus"], "complete") == [True] * 8


def test_racks_with_one_clique_are_different_domains(edited):
    other = UUID.replace("0123", "9999")
    assert with_driver(edited(*[(UUID, other)] * 2))["domain"] == f"{other}.32766"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ([(UUID, "00000000-0000-0000-0000-000000000000")] * 2, "the scheduler names rack7"),
        ([("Completed", "N/A")] * 2, "the scheduler names rack7"),
        ([("Completed", "In Progress")] * 2, "0008:01:00.0 has not joined its fabric yet"),
        ([("Success", "Timeout")], "0008:01:00.0 has not joined its fabric: Timeout"),
        ([("32766", "7")], "not all in one NVLink domain"),
    ],
)
def test_a_driver_that_denies_a_domain_is_believed(edited, changes, reason):
    host = with_driver(edited(*changes), **BLOCK)
    assert host["domain"] == ""
    assert reason in unknown(host, "NVML")


def test_the_user_overrides_the_driver_and_the_driver_the_scheduler():
    assert with_driver(QUERY, **BLOCK)["domain"] == DOMAIN
    assert with_driver(QUERY, **BLOCK, STINT_NVLINK_DOMAIN="mine")["domain"] == "mine"


def test_without_a_summary_the_health_comes_from_the_mask(edited):
    degraded = ("Full", "Degraded")
    assert each(with_driver(edited(degraded))["gpus"], "healthy") == [True, True]
    host = with_driver(edited(degraded, ("580.10", "560.10")))
    assert each(host["gpus"], "healthy") == [False, True]
    assert (host["domain"], host["tray"]) == (DOMAIN, 11)


def test_old_drivers_tell_what_they_can():
    old = with_driver(QUERY, driver="old", **BLOCK)
    assert (old["domain"], old["tray"]) == (DOMAIN, None)
    assert [old["gpus"][0][key] for key in ("healthy", "c2c", "module")] == [None, None, 2]
    oldest = with_driver(QUERY, driver="oldest", **BLOCK)
    assert oldest["domain"] == "rack7"
    assert each(oldest["gpus"], "nvlinks") == [18, 16]
    assert unknown(oldest, "NVML") == "NVML: cannot ask about the fabric: Function Not Found"


def test_a_driver_that_fails_to_start_leaves_pci_and_the_scheduler():
    host = described(SUPERCHIP, **BLOCK)
    assert unknown(host, "NVML") == "NVML: cannot start: Driver Not Loaded"
    assert (each(host["gpus"], "uuid"), host["domain"]) == (["", ""], "rack7")


def test_a_lost_gpu_is_named_and_never_chosen(edited):
    host = with_driver(edited(("<uuid>", "<lost/><uuid>")), 1)
    assert unknown(host, "NVML") == "NVML: GPU 0 does not answer: GPU is lost"
    assert [host["ranks"][0][key] for key in ("gpu", "nics")] == ["0018:01:00.0", ["ibP16p3s0"]]


@pytest.mark.parametrize(
    ("address", "pattern", "node", "domain", "switches", "reason"),
    [
        ("spine.leaf1.n2", "switch.switch.node", "n2", "", ["spine", "leaf1"], ""),
        ("s[1-2].leaf.n2.site", "switch.switch.node", "n2.site", "", ["s[1-2]", "leaf"], ""),
        (".leaf.n2", "switch.switch.node", "n2", "", ["leaf"], ""),
        ("leaf.1.n2", "switch.node", "n2", "", ["leaf.1"], ""),
        ("rack.7.n2", "block.node", "n2", "rack.7", [], ""),
        ("n2", "node", "n2", "", [], ""),
        ("top.leaf.1.n2", "switch.switch.node", "n2", "", ["top.leaf.1"], "hide the upper"),
        ("leaf.n1", "switch.node", "n2", "", [], "is not that of n2"),
        ("leaf.n2", "switch.switch.node", "n2", "", [], "does not fit the pattern"),
        ("leaf.n2", "", "n2", "", [], "does not fit the pattern"),
        ("leaf.n2", "ring.node", "n2", "", [], "does not fit the pattern"),
    ],
)
def test_slurm_names_the_host_and_its_place(address, pattern, node, domain, switches, reason):
    variables = {"SLURM_TOPOLOGY_ADDR": address, "SLURM_TOPOLOGY_ADDR_PATTERN": pattern}
    host = described(SUPERCHIP, SLURMD_NODENAME=node, **variables)
    assert (host["name"], host["domain"], host["switches"]) == (node, domain, switches)
    assert reason in unknown(host, "Slurm") if reason else not unknown(host, "Slurm")


def test_the_user_overrides_name_and_switches():
    slurm = {"SLURM_TOPOLOGY_ADDR": "leaf.n1", "SLURM_TOPOLOGY_ADDR_PATTERN": "switch.node"}
    host = probe(**slurm, SLURMD_NODENAME="n1", STINT_HOST="mine", STINT_SWITCHES="top, a.1,")
    assert (host["name"], host["switches"]) == ("mine", ["top", "a.1"])


LABELS = {"nvidia.com/gpu.clique": DOMAIN, "fabric.topograph.run/tier-0": "leaf"}


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(f'{key}="{value}"' for key, value in LABELS.items()),
        "\ufeff# saved\r\n" + "".join(f"{key}={value}\r\n" for key, value in LABELS.items()),
        json.dumps({"kind": "Node", "metadata": {"labels": LABELS}}, indent=2),
    ],
    ids=["downward", "windows", "node"],
)
def test_labels_are_read_from_a_file(tmp_path, text):
    (tmp_path / "labels").write_text(text)
    host = described(SUPERCHIP, STINT_NODE_LABELS=tmp_path / "labels", **BLOCK)
    assert (host["domain"], host["switches"]) == (DOMAIN, ["leaf"])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "labels: No such file"),
        ('a="b"\n\noops', "labels:3: expected key="),
        ('{"metadata": ', "not the JSON of one Node"),
        ('{"metadata": {}, "items": []}', "not the JSON of one Node"),
        ("x" * (3 << 20), "larger than 2 MiB"),
    ],
    ids=["absent", "line", "cut", "list", "huge"],
)
def test_a_broken_file_of_labels_is_an_unknown(tmp_path, text, reason):
    if text:
        (tmp_path / "labels").write_text(text)
    host = probe(STINT_NODE_LABELS=tmp_path / "labels")
    assert reason in unknown(host, "STINT_NODE_LABELS")
