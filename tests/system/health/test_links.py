"""Jobs on hosts in network namespaces, between which paths become slow or die."""

import itertools

import pytest

from hosts import Cluster, can_make_hosts
from launchers import hosts_of

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="it needs root, and nftables")

WITH_TRAFFIC = "paced_job --steps 100000000 --step-ms 5 --state-mib 1 --gradient-kib 128"
SETTINGS = {"STINT_SLOW_LINK_FACTOR": 3, "STINT_CHECKS": "none", "STINT_MIN_HANG_TIMEOUT": 1}
OPTIONS = "--processes 1 --heartbeat-timeout 4"


def findings(job):
    return [each for each in job.events("finding") if each["check"] == "link"]


def named(job):
    return [(sorted([each["host"], each["peer"]]), each["remedy"]) for each in findings(job)]


def ring_of(generation):
    return [member["host"] for member in generation["members"]]


def neighbours_without_coordinator(generation):
    ring = ring_of(generation)
    pairs = itertools.pairwise(ring + ring[:1])
    return next(sorted(pair) for pair in pairs if generation["host"] not in pair)


def training_after_move(job, ranks, moves=1):
    job.wait_for(lambda: len(job.events("stint.move")) >= moves)
    return job.wait_for_training(ranks, after=job.events("stint.move")[moves - 1]["generation"])


def no_step_is_repeated(job):
    made = [each["step"] for each in job.events("step")]
    return len(made) == len(set(made))


def test_a_dead_link_costs_one_host_until_it_works_again(tmp_path):
    settings = SETTINGS | {"STINT_LINK_RETRY": 2, "STINT_SLOW_LINK_FACTOR": 0}
    with Cluster(4, tmp_path, f"-n 4 {OPTIONS}", WITH_TRAFFIC, settings) as cluster:
        job = cluster.jobs["host1"]
        ends = neighbours_without_coordinator(job.wait_for_training(4, step=10))
        cluster.cut_link(*ends)
        during = training_after_move(job, 3)
        assert len(set(ends) & set(hosts_of(during))) == 1
        cluster.partition([])
        job.wait_for_training(4, after=during["generation"])
    assert named(job)[0] == (ends, "ignore")
    assert "is dead" in findings(job)[0]["evidence"]
    assert job.events("quarantine") == []
    assert no_step_is_repeated(job)


def test_a_job_that_cannot_shrink_trains_around_a_dead_link_that_was_there_at_its_start(tmp_path):
    class Cut(Cluster):
        def launch(self, name):
            if not self.jobs:
                self.cut_link("host3", "host4")
            super().launch(name)
            if name == "host1":  # It is to be the coordinator.
                self.jobs[name].wait_for(lambda: list(tmp_path.glob("generations/*.claim.json")))

    with Cut(4, tmp_path, f"-n 4 --min 4 {OPTIONS}", WITH_TRAFFIC, SETTINGS) as cluster:
        job = cluster.jobs["host1"]
        ring = ring_of(job.wait_for_training(4, step=10))
    assert abs(ring.index("host3") - ring.index("host4")) == 2
    assert named(job)[0] == (["host3", "host4"], "ignore")


def test_ranks_are_placed_around_a_slow_link_and_no_step_is_lost(tmp_path):
    with Cluster(4, tmp_path, f"-n 4 {OPTIONS}", f"{WITH_TRAFFIC} --sharded", SETTINGS) as cluster:
        job = cluster.jobs["host1"]
        ends = neighbours_without_coordinator(job.wait_for_training(4, step=10))
        cluster.limit_path(*ends, 16)
        ring = ring_of(training_after_move(job, 4))
    assert abs(ring.index(ends[0]) - ring.index(ends[1])) == 2
    assert named(job)[0] == (ends, "ignore")
    assert job.events("quarantine") == []
    assert no_step_is_repeated(job)


def test_a_host_whose_port_has_become_slow_gives_way_to_a_spare(tmp_path):
    """A probe that is under way when the port slows down may see only one of its paths."""
    with Cluster(4, tmp_path, f"-n 3 {OPTIONS}", WITH_TRAFFIC, SETTINGS) as cluster:
        job = cluster.jobs["host1"]
        job.wait_for(lambda: sum("spares" in each for each in job.events("step")) > 20)
        sick = hosts_of(job.wait_for_training(3))[0]
        cluster.limit_port(sick, 16)
        job.wait_for(lambda: sick not in hosts_of(job.wait_for_training(3)))
        job.wait_for(lambda: findings(job))
    assert all(sick in ends for ends, _ in named(job))
    assert job.events("quarantine") == []
    assert no_step_is_repeated(job)
