"""Jobs across hosts in network namespaces, with one launcher on each."""

import subprocess
import sys

import pytest

from hosts import Cluster, can_make_hosts
from stint_job import ROOT
from support import paced, pids, steps

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="it needs root, and nftables")

OPTIONS = "--processes 2 --heartbeat-timeout 2"


def host_of_coordinator(generation):
    return next(
        m["host"] for m in generation["members"] if m["pid"] == generation["coordinator_pid"]
    )


def choose(cluster, generation, with_coordinator):
    """A host to strike, and the job on one that stays."""
    home = host_of_coordinator(generation)
    others = [name for name in cluster.hosts if name != home]
    return (home if with_coordinator else others[0]), cluster.jobs[others[-1]]


@pytest.mark.parametrize("with_coordinator", [True, False])
def test_a_host_loses_power_and_no_storage_is_read(tmp_path, with_coordinator):
    with Cluster(3, tmp_path, f"-n 6 {OPTIONS}", paced(10**8, "--sharded")) as cluster:
        first = cluster.jobs["host1"].wait_for_training(6, step=10)
        victim, job = choose(cluster, first, with_coordinator)
        cluster.cut_power(victim)
        job.wait_for_training(4)
        cluster.partition([])
        cluster.launch(victim)
        last = job.wait_for_training(6, after=first["generation"])
        lost = [each for each in first["members"] if each["host"] == victim]
        assert [(f["cause"], f["culprits"]) for f in job.events("fault")] == [
            ("process went silent", lost)
        ]
        assert len(set(pids(first)) & set(pids(last))) == 4
        assert {each["source"] for each in job.events("restore")[1:]} == {"snapshot"}


@pytest.mark.parametrize("with_coordinator", [True, False])
def test_the_majority_trains_on_and_takes_the_others_back(tmp_path, with_coordinator):
    with Cluster(3, tmp_path, f"-n 6 {OPTIONS}", paced(10**8)) as cluster:
        first = cluster.jobs["host1"].wait_for_training(6, step=10)
        victim, job = choose(cluster, first, with_coordinator)
        cluster.partition([victim])
        during = job.wait_for_training(4, step=max(steps(tmp_path)) + 600)
        assert victim not in {each["host"] for each in during["members"]}
        assert len(job.events("generation")) == 2
        cluster.partition([])
        last = job.wait_for_training(6, after=during["generation"])
        assert set(pids(last)) == set(pids(first))
    assert len(set(steps(tmp_path))) == max(steps(tmp_path))


def test_of_two_equal_halves_exactly_one_trains(tmp_path):
    with Cluster(2, tmp_path, f"-n 4 {OPTIONS}", paced(10**8)) as cluster:
        job = cluster.jobs["host1"]
        first = job.wait_for_training(4, step=10)
        cluster.partition(["host1"])
        during = job.wait_for_training(2, step=max(steps(tmp_path)) + 700)
        assert len(job.events("generation")) == 2
        cluster.partition([])
        assert set(pids(job.wait_for_training(4, after=during["generation"]))) == set(pids(first))


@pytest.mark.parametrize("program", ["paced", "gpt"])
def test_a_short_chaos_run(tmp_path, program):
    command = [sys.executable, ROOT / "bench/chaos.py", "--faults=24", f"--program={program}"]
    done = subprocess.run(
        [*command, f"--scratch={tmp_path}"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
