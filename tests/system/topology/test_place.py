"""The command stint place."""

import json
from collections import Counter, defaultdict
from xml.etree import ElementTree

import pytest

from public_data import TOPOLOGIES, needs_topologies
from stint_job import ROOT
from support import stint, stint_json

CAPTURES = TOPOLOGIES / "slurm"


@pytest.fixture
def racks(tmp_path):
    """Two racks of four trays and one of three, with interleaved names."""
    path = tmp_path / "topology.conf"
    path.write_text(
        "BlockName=a Nodes=n[1,4,7,10]\nBlockName=b Nodes=n[2,5,8,11]\nBlockName=c Nodes=n[3,6,9]\n"
    )
    return path


def place(files, mesh, *more):
    return stint_json("place", "--mesh", mesh, "--gpus-per-host", 4, files, *more)


def domains_of_groups(plan, outer_axis):
    groups = defaultdict(set)
    for each in plan["ranks"]:
        groups[each["coords"][outer_axis]].add(each["nvlink_domain"])
    return list(groups.values())


def spares_by_domain(plan):
    return Counter(each["nvlink_domain"] for each in plan["spares"])


def test_groups_stay_in_racks_and_beat_hostname_order(racks):
    plan = place(racks, "data=*,tensor=8")
    assert [each["rank"] for each in plan["ranks"]] == list(range(40))
    assert plan["ranks"][13] == {
        "rank": 13,
        "host": "n10",
        "gpu": 1,
        "nvlink_domain": "a",
        "coords": {"data": 1, "tensor": 5},
    }
    assert domains_of_groups(plan, "data") == [{"a"}, {"a"}, {"b"}, {"b"}, {"c"}]
    assert {each["host"] for each in plan["spares"]} == {"n9"}
    assert plan["confined"] == {"axes": ["tensor"], "run": 8, "stranded": 4}
    assert plan["traffic"]["placed"]["tensor"]["network"] == 0
    assert plan["traffic"]["hostname_order"]["tensor"]["network"] == 5 * 2 * 1.75


def test_the_table_says_what_is_confined_and_what_that_costs(racks):
    done = stint("place", "--mesh", "data=*,pipeline=2,tensor=4", "--gpus-per-host", 4, racks)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "mesh data=5,pipeline=2,tensor=4" in lines
    assert any("pipeline, tensor: each run of 8" in line and "4 slots" in line for line in lines)
    assert "c 3 12 4 32-39 n9" in lines
    assert "pipeline network 0.0 40.0" in lines


def test_options_choose_the_hosts_the_size_and_the_confined_axes(racks):
    def hosts(*options):
        return {each["host"] for each in place(racks, "data=*", *options)["ranks"]}

    assert hosts("--hosts", "n[1-3]", "--exclude", "n2") == {"n1", "n3"}
    assert hosts("--ranks", 16) == {"n1", "n4", "n7", "n10"}
    assert spares_by_domain(place(racks, "data=*", "--spares", 12)) == {"a": 4, "b": 4, "c": 4}
    mesh = "data=*,pipeline=3,tensor=4"
    assert place(racks, mesh)["confined"]["run"] == 12
    assert place(racks, mesh, "--confine", "tensor")["confined"]["run"] == 4
    assert len(place(racks, "data=*,tensor=20", "--confine", "none")["ranks"]) == 40
    experts = place(racks, "data=*,tensor=2", "--overlay", "shard=*,expert=16")
    assert domains_of_groups(experts, "shard") == [{"a"}, {"b"}]


def test_a_model_knows_its_gpus():
    plan = stint_json("place", "--mesh", "data=*,expert=64", "gb200-nvl72:3")
    assert list(spares_by_domain(plan).values()) == [8, 8, 8]


def test_after_a_fault_the_fewest_ranks_move(racks, tmp_path):
    before = place(racks, "data=*,tensor=8")
    path = tmp_path / "before.json"
    path.write_text(json.dumps(before))

    def without(hosts):
        return place(racks, "data=*,tensor=8", "--previous", path, "--exclude", hosts)

    replaced = without("n3")
    assert replaced["moved"] == [32, 33, 34, 35]
    assert [each["host"] for each in replaced["ranks"][32:]] == ["n9"] * 4 + ["n6"] * 4
    assert replaced["ranks"][:32] == before["ranks"][:32]
    shrunk = without("n1")
    assert (len(shrunk["ranks"]), shrunk["moved"]) == (32, [])
    other = stint("place", "--gpus-per-host", 4, racks, "--previous", path)
    assert (other.returncode, "data=*,tensor=8" in other.stderr) == (2, True)


def test_the_hostfile_and_the_picture_show_the_same_plan(racks, tmp_path):
    hostfile, picture = tmp_path / "hosts", tmp_path / "racks.svg"
    racks.write_text(racks.read_text().replace("BlockName=c", "BlockName=c&<"))
    plan = place(racks, "data=*,tensor=8", "--hostfile", hostfile, "--svg", picture)
    assert hostfile.read_text().splitlines() == [each["host"] for each in plan["ranks"]]
    drawn = list(ElementTree.parse(picture).getroot())
    colours = Counter(each.get("fill") for each in drawn if each.get("class") == "rank")
    assert list(colours.values()) == [8] * 5
    assert sum(each.get("class") == "spare" for each in drawn) == 4
    assert {"n11", "c&<", "39"} <= {each.text for each in drawn}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--mesh data=*,tensor=32", "2 of 16 slots, 1 of 12 slots"),
        ("--mesh data=*,tensor=16 --ranks 48", "44 slots and only 32"),
        ("--mesh data=*,tensor=8 --ranks 12", "12 ranks do not fill"),
        ("--ranks 40 --spares 8", "40 ranks beside 8 spares"),
        ("--mesh data=*,tensor=*", "only one elastic axis"),
        ("--mesh data=*,tensor=0", "'tensor=0' is not an axis"),
        ("--mesh data=*,tensor=4x", "'tensor=4x' is not an axis"),
        ("--mesh data=*,tensor=99999999999", "is not an axis"),
        ("--mesh data", "'data' is not an axis"),
        ("--overlay data=*,expert=2", "two meshes have an axis 'data'"),
        ("--confine data", "'data' is no inner axis"),
        ("--confine expert", "'expert' is no inner axis"),
        ("--exclude n[11-13]", "no host n[12-13]"),
        ("--exclude n[1-11]", "there are 0 slots"),
        ("--previous {racks}", "is not the output of stint place"),
        ("--previous {racks}.absent", "No such file"),
        ("--previous {racks.parent}", "Is a directory"),
        ("--svg {racks}/below", "cannot write"),
    ],
)
def test_bad_input_is_refused_with_the_numbers(racks, arguments, words):
    done = stint("place", "--gpus-per-host", 4, racks, *arguments.format(racks=racks).split())
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


def test_gpus_are_never_guessed(racks):
    done = stint("place", racks)
    assert (done.returncode, "--gpus-per-host" in done.stderr) == (2, True)


@needs_topologies
def test_interleaved_blocks():
    plan = place(CAPTURES / "block-4x18.conf", "data=*,expert=64")
    assert [len(each) for each in domains_of_groups(plan, "data")] == [1] * 4
    assert list(spares_by_domain(plan).values()) == [8] * 4
    assert plan["traffic"]["placed"]["expert"]["network"] == 0
    assert plan["traffic"]["hostname_order"]["expert"]["network"] > 0


@needs_topologies
def test_each_of_many_blocks_gets_a_spare_host():
    plan = place(CAPTURES / "block-topograph.conf", "data=*,tensor=4", "--spares", 48)
    assert list(spares_by_domain(plan).values()) == [4] * 12
    assert len({each["host"] for each in plan["spares"]}) == 12


@needs_topologies
def test_a_ring_enters_each_leaf_once():
    plan = place(CAPTURES / "tree-azure.conf", "data=*,tensor=4")
    rings, leaves, buffers = 4, 5, 2 * 15 / 16
    assert plan["traffic"]["placed"]["data"]["tier2"] == rings * leaves * buffers
    assert plan["traffic"]["placed"]["data"]["off_rail"] == 0


@needs_topologies
def test_a_tree_without_a_root_is_placed():
    plan = place(CAPTURES / "tree-sharp-guids.conf", "data=*,tensor=4")
    assert len({(each["host"], each["gpu"]) for each in plan["ranks"]}) == 512


def test_what_its_own_tool_calls_unusable_gets_no_rank(tmp_path):
    def node(name, allocatable=2, ready="True", **spec):
        counts = {"capacity": 2, "allocatable": allocatable}
        status = {kind: {"nvidia.com/gpu": str(count)} for kind, count in counts.items()}
        status["conditions"] = [{"type": "Ready", "status": ready}]
        return {"metadata": {"name": name}, "spec": spec, "status": status}

    nodes = [node("a", 1), node("b", unschedulable=True), node("c", ready="Unknown"), node("d")]
    nodes.append(node("e", taints=[{"key": "node.kubernetes.io/out-of-service"}]))
    nodes[0]["spec"]["taints"] = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]
    (tmp_path / "nodes.json").write_text(json.dumps({"items": nodes}))
    sound = (ROOT / "tests/topology_files/smi.xml").read_text()
    reset = "<gpu_recovery_action>Reset</gpu_recovery_action><product_name>"
    (tmp_path / "d.xml").write_text(sound.replace("<product_name>", reset, 1))
    files = [tmp_path / "nodes.json", f"d={tmp_path}/d.xml"]
    (tmp_path / "graph.json").write_text(stint("topo", *files, "--json").stdout)
    for given in (files, [tmp_path / "graph.json"], [*files, "--gpus-per-host=1"]):
        done = stint("place", *given, "--json")
        ranks = json.loads(done.stdout)["ranks"]
        assert sorted((each["host"], each["gpu"]) for each in ranks) == [("a", 0), ("d", 1)]
        assert "b gets no rank: it is cordoned" in done.stderr
