"""A slow rank moves to other hardware, and a host is blamed only if the slowness stays behind."""

import contextlib

import pytest

from launchers import hosts, hosts_of
from support import Job, each_step_once, stint_json

WATCHED = {"STINT_STRAGGLER_FACTOR": 1.2, "STINT_CHECKS": "none"}


def warnings(job):
    return [each["cause"] for each in job.events("warning") if "no host is blamed" in each["cause"]]


@pytest.mark.parametrize(("place", "name"), [(0, "rank 0"), ("coordinator", "the coordinator")])
def test_a_place_that_the_program_keeps_busy_costs_no_host(tmp_path, place, name):
    env = WATCHED | {"ILLNESS": "slow", "SICK_RANK": place, "SICK_FROM": 0, "STEP_MS": 40}
    with hosts(tmp_path, 4, "-n 3", "sick_job", env | {"STEPS": 10**6}) as jobs:
        job = jobs["host0"]
        job.wait_for(lambda: any(name in each for each in warnings(job)))
        last = stint_json("ctl", tmp_path, "stop")["step"]
        assert job.wait() == 0
    assert job.events("quarantine") == []
    assert each_step_once(tmp_path, last)


@pytest.mark.parametrize("flags", ["", "--restart-processes"])
def test_a_slow_host_is_named_after_a_move_that_loses_no_step_of_sharded_state(tmp_path, flags):
    def start(host, step_ms):
        program = f"paced_job --steps 100000000 --step-ms {step_ms} --state-mib 1 --sharded"
        return Job(tmp_path, f"-n 3 --processes 1 {flags}", program, WATCHED | {"STINT_HOST": host})

    def rank_of_slow(generation):
        return next(each["rank"] for each in generation["members"] if each["host"] == "slow")

    with contextlib.ExitStack() as stack:
        job, *_ = [stack.enter_context(start(*each)) for each in [("a", 1), ("b", 1), ("slow", 30)]]
        first = job.wait_for_training(3)
        finding = job.wait_for(lambda: [f for f in job.events("finding") if f["host"] == "slow"])[0]
        last = stint_json("ctl", tmp_path, "stop")["step"]
        assert job.wait() == 0
    assert (finding["check"], finding["remedy"]) == ("straggler", "ignore")
    assert "as another rank too" in finding["evidence"]
    assert finding["rank"] != rank_of_slow(first)
    assert hosts_of(job.events("generation")[-1]) == hosts_of(first)
    assert each_step_once(tmp_path, last)


def test_in_a_job_of_fixed_size_a_spare_takes_a_slow_rank_and_nobody_else_moves(tmp_path):
    def start(host, step_ms):
        program = f"paced_job --steps 100000000 --step-ms {step_ms} --state-mib 1 --sharded"
        return Job(tmp_path, "-n 3 --min 3 --processes 1", program, WATCHED | {"STINT_HOST": host})

    with contextlib.ExitStack() as stack:
        job, *_ = [stack.enter_context(start(*each)) for each in [("a", 1), ("b", 1), ("slow", 30)]]
        first = job.wait_for_training(3)
        stack.enter_context(start("spare", 1))
        job.wait_for(lambda: "spare" in hosts_of(job.wait_for_training(3)))
        last = stint_json("ctl", tmp_path, "stop")["step"]
        assert job.wait() == 0
    assert hosts_of(first) == ["a", "b", "slow"]
    assert [each["host"] for each in job.events("generation")[-1]["members"]] == ["a", "b", "spare"]
    assert each_step_once(tmp_path, last)
