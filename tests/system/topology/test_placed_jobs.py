"""Live jobs whose hosts stand in racks. A host is a launcher with a name and Slurm's variables."""

import contextlib
import os
import signal
import subprocess

import pytest

from stint_job import BIN
from support import Job, kill, pids

INTERLEAVED = {"n1": "rackA", "n2": "rackB", "n3": "rackA", "n4": "rackB"}


@pytest.fixture
def launch(tmp_path):
    with contextlib.ExitStack() as jobs:

        def start(host, rack, options="-n 4", **script):
            env = {"SLURMD_NODENAME": host, "STEPS": 10**8, "TENSOR": 2, "FLAT": 1} | script
            if rack:
                env["SLURM_TOPOLOGY_ADDR"] = f"{rack}.{host}"
                env["SLURM_TOPOLOGY_ADDR_PATTERN"] = "block.node"
            options = f"--processes 1 --no-respawn {options}"
            return jobs.enter_context(Job(tmp_path / "run", options, "scripted_job", env))

        yield start


def hosts(generation):
    return [member["host"] for member in generation["members"]]


@pytest.mark.parametrize(
    ("placement", "order"),
    [("topology", ["n1", "n3", "n2", "n4"]), ("hostname", ["n1", "n2", "n3", "n4"])],
)
def test_rank_order_comes_from_the_topology_and_not_from_names_or_arrival(launch, placement, order):
    for host in ["n4", "n1", "n2", "n3"]:
        job = launch(host, INTERLEAVED[host], f"-n 4 --placement {placement}")
    assert hosts(job.wait_for_training(4)) == order
    assert job.events("snapshots")[0]["replicas"] == "another NVLink domain"


def test_a_spare_joins_an_inner_group_only_from_the_same_rack(launch):
    job, *_ = (launch(host, rack) for host, rack in INTERLEAVED.items())
    first = job.wait_for_training(4, step=5)
    assert first["confined"] == 2
    launch("n5", "rackC")
    kill(pids(first)[3])
    shrunk = job.wait_for_training(2, step=5)
    assert hosts(shrunk) == ["n1", "n3"]
    launch("n6", "rackB")
    assert hosts(job.wait_for_training(4, after=shrunk["generation"])) == ["n1", "n3", "n2", "n6"]
    assert [len(each["members"]) for each in job.events("generation")] == [4, 2, 4]


def test_a_rack_is_lost_and_its_shards_come_from_the_other(launch):
    job, *_ = (launch(host, rack) for host, rack in INTERLEAVED.items())
    first = job.wait_for_training(4, step=40)
    kill(*pids(first)[2:])
    assert hosts(job.wait_for_training(2)) == ["n1", "n3"]
    assert job.events("restore")[-1]["source"] == "snapshot"
    assert job.events("restore")[-1]["step"] > 0


@pytest.mark.parametrize("spare_racks", [["rackA"], ["rackC", "rackC", "rackD", "rackD"]])
def test_survivors_that_lose_their_ranks_still_give_their_state(launch, spare_racks):
    """Each rack loses another half of the model, and there is no snapshot or checkpoint."""
    job, *_ = (launch(host, rack, FLAT=0) for host, rack in INTERLEAVED.items())
    job.wait_for_training(4, step=5)
    for number, rack in enumerate(spare_racks):
        spare = launch(f"spare{number}", rack, FLAT=0)
        (pid,) = spare.wait_for(spare.processes)
        job.wait_for(lambda pid=pid: f"pid={pid}," in subprocess.getoutput("ss -Htnp"))
    first = job.wait_for_training(4, step=job.events("step")[-1]["step"] + 20)
    victims = pids(first)[1:3]
    kill(*victims, how=signal.SIGSTOP)
    kill(*victims)
    last = job.wait_for_training(2 if spare_racks == ["rackA"] else 4, after=first["generation"])
    assert "n4" not in hosts(last)
    assert min(each["step"] for each in job.events("restore")[1:]) >= 5
    assert job.events("restore")[1]["source"] == "peers"


def test_a_mesh_that_cannot_fit_is_refused_on_every_host_with_the_numbers(launch):
    racks = INTERLEAVED | {"n4": "rackA"}
    jobs = [launch(host, rack, "-n 4 --heartbeat-timeout 4") for host, rack in racks.items()]
    for job in jobs:
        assert job.wait() == 2
        assert "4 ranks" in job.output
        assert "1 of 3" in job.output
        assert "STINT_CONFINE=none" in job.output


def test_groups_may_straddle_racks_if_the_user_says_so(launch):
    for host, rack in (INTERLEAVED | {"n4": "rackA"}).items():
        job = launch(host, rack, "-n 4 --confine none")
    assert hosts(job.wait_for_training(4))[:2] == ["n1", "n3"]


def test_a_file_can_say_where_hosts_stand(launch, tmp_path):
    conf = tmp_path / "topology.conf"
    conf.write_text("BlockName=a Nodes=n[1,4]\nBlockName=b Nodes=n[2-3]\n")
    stranger = launch("n9", None, f"-n 4 --topology {conf}")
    assert stranger.wait() == 2
    assert "n9, is none of the 4" in stranger.output
    for host in INTERLEAVED:
        job = launch(host, None, f"-n 4 --topology {conf}")
    assert hosts(job.wait_for_training(4)) == ["n1", "n4", "n2", "n3"]


def test_a_switch_whose_name_has_commas_stays_one(launch, tmp_path):
    graph = tmp_path / "graph.json"
    graph.write_text('{"hosts": [{"name": "n1", "switches": ["s[1,3],t", "leaf"]}]}')
    job = launch("n1", None, f"-n 1 --topology {graph}", STEPS=1, SHOW_CLUSTER=1, TENSOR=1)
    assert job.wait() == 0
    assert "cluster: n1@ leaf:1 s[1,3],t:1\n" in job.output


def test_every_rank_sees_one_cluster_graph(launch):
    jobs = [
        launch(host, rack, STEPS=1, SHOW_CLUSTER=1, STINT_SWITCHES=f"spine,leaf-{rack}")
        for host, rack in INTERLEAVED.items()
    ]
    for job in jobs:
        assert job.wait() == 0
        assert (
            "cluster: n1@rackA n2@rackB n3@rackA n4@rackB leaf-rackA:1 leaf-rackB:1 spine:2\n"
            in (job.output)
        )


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="it needs CPUs 0 and 1")
@pytest.mark.parametrize(("bind", "expected"), [(1, [{0}, {1}]), (0, [{0, 1}, {0, 1}])])
def test_ranks_are_bound_to_the_numa_nodes_of_a_simulated_host(tmp_path, bind, expected):
    env = {"HWLOC_SYNTHETIC": "package:2 numa:1 core:1 pu:1", "STINT_BIND": bind, "STEPS": 10**8}
    with Job(tmp_path, "-n 2", "scripted_job", env) as job:
        ranks = pids(job.wait_for_training(2))
        assert [os.sched_getaffinity(pid) & {0, 1} for pid in ranks] == expected


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--placement=random", "neither topology nor"),
        ("--confine=tensr", "choose from: tensor, none"),
    ],
)
def test_a_misspelt_choice_is_named(tmp_path, flag, cause):
    command = [BIN / "stint", "run", "-n", "2", flag, "--run-dir", tmp_path, "--"]
    done = subprocess.run(
        [*command, BIN / "scripted_job"],
        env=os.environ | {"TENSOR": "2"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 2
    assert cause in done.stderr
