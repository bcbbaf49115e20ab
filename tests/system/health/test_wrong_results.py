"""A wrong result is undone, and a host is evicted for it only if it follows the hardware.

sick_job fails unless it ends with the right weights.
"""

import contextlib

import pytest

from launchers import hosts, hosts_of
from support import Job, stint_json

ILLNESSES = [
    ("weights", "replicas"),
    ("memory", "replicas"),
    ("arithmetic", "cross_check"),
    ("nan_rank", "non_finite"),
]
FOLLOWS_THE_RANK = "as they did when another process was in rank"


@contextlib.contextmanager
def endless(run_dir, illness, options="-n 4", **more):
    """Gives host0's job, and afterwards stops the run."""
    env = {"ILLNESS": illness, "SICK_HOST": "host2", "STEPS": 10**8, "STINT_COMPARE_EVERY": 10}
    with hosts(
        run_dir, 4, options, "sick_job", env | {"STINT_CHECKPOINT_EVERY": 10} | more
    ) as jobs:
        yield jobs["host0"]
        stint_json("ctl", run_dir, "stop")
        assert [job.wait() for job in jobs.values()] == [0] * 4


def findings(job):
    return [(each["host"], each["check"], each["remedy"]) for each in job.events("finding")]


def wait_for_eviction(job):
    """Also for the host's next process: one that starts after a stop waits for a new launch."""
    [quarantine] = job.wait_for(lambda: job.events("quarantine"))
    job.wait_for(lambda: any("in quarantine" in each["cause"] for each in job.events("waiting")))
    return job.wait_for_training(3, after=quarantine["generation"])


def refused(run_dir, illness, options="-n 4", **more):
    env = {"ILLNESS": illness, "STEPS": 10**8, "STINT_COMPARE_EVERY": 10}
    with Job(run_dir, f"{options} --checkpoint-every 10", "sick_job", env | more) as job:
        assert job.wait() == 2
    return job


@pytest.mark.parametrize(("illness", "check"), ILLNESSES)
def test_a_host_that_is_wrong_again_is_evicted_and_its_damage_undone(tmp_path, illness, check):
    with endless(tmp_path, illness) as job:
        assert hosts_of(wait_for_eviction(job)) == ["host0", "host1", "host3"]
    assert findings(job) == [("host2", check, "restart"), ("host2", check, "evict")]
    assert stint_json("status", tmp_path)["quarantined"] == ["host2"]
    assert (stint_json("report", tmp_path)["repeated_steps"] > 0) == (illness != "nan_rank")


@pytest.mark.parametrize(("illness", "check"), ILLNESSES)
def test_so_is_one_in_a_job_that_cannot_shrink(tmp_path, illness, check):
    env = {"ILLNESS": illness, "SICK_HOST": "host2", "STEPS": 10**8, "STINT_COMPARE_EVERY": 10}
    with hosts(tmp_path, 4, "-n 4 --min 4 --checkpoint-every 10", "sick_job", env) as jobs:
        job = jobs["host0"]
        job.wait_for(lambda: job.events("quarantine"))
    assert findings(job) == [("host2", check, "restart"), ("host2", check, "evict")]
    assert len({each["rank"] for each in job.events("finding")}) == 2


def test_so_is_one_in_a_job_whose_processes_all_restart(tmp_path):
    with endless(tmp_path, "arithmetic", "-n 4 --restart-processes") as job:
        wait_for_eviction(job)
    assert stint_json("status", tmp_path)["quarantined"] == ["host2"]


def test_so_is_one_that_has_been_wrong_from_the_start(tmp_path):
    with endless(tmp_path, "arithmetic", SICK_FROM=0) as job:
        wait_for_eviction(job)
    assert stint_json("status", tmp_path)["quarantined"] == ["host2"]


def test_so_is_one_that_rejoins_a_divided_model_between_cross_checks(tmp_path):
    """The ranks that sum with it differ from the others, and neither half is a majority."""
    env = {"ILLNESS": "arithmetic", "SICK_HOST": "sick", "SICK_FROM": 0, "STEPS": 10**8}
    env |= {"TENSOR_RANKS": 2, "CROSS_CHECK_EVERY": 10**8, "STINT_COMPARE_EVERY": 5}
    options = "-n 6 --checkpoint-every 10"

    def sick_host(more):
        own = env | {"STINT_HOST": "sick"}
        return Job(tmp_path, f"--processes 1 {options} {more}", "sick_job", own)

    with hosts(tmp_path, 5, options, "sick_job", env) as jobs, sick_host("--no-respawn"):
        job = jobs["host0"]
        job.wait_for_training(4, step=20)
        with sick_host(""):
            [quarantine] = job.wait_for(lambda: job.events("quarantine"))
            job.wait_for_training(4, after=quarantine["generation"])
    assert findings(job)[0] == ("sick", "cross_check", "restart")
    assert findings(job)[-1] == ("sick", "replicas", "evict")
    assert {host for host, _, _ in findings(job)} == {"sick"}


def test_one_flipped_bit_is_undone_and_costs_its_host_only_a_restart(tmp_path):
    run_dir = tmp_path / "run"
    with endless(run_dir, "weights", ONCE_FILE=tmp_path / "struck") as job:
        [finding] = job.wait_for(lambda: job.events("finding"))
        job.wait_for_training(4, after=finding["generation"])
    assert findings(job) == [("host2", "replicas", "restart")]
    assert job.events("quarantine") == []


def test_a_policy_can_evict_at_the_first_wrong_result(tmp_path):
    with endless(tmp_path, "arithmetic", STRICT=1) as job:
        wait_for_eviction(job)
    assert findings(job) == [("host2", "cross_check", "evict")]


def test_corruption_is_undone_from_beyond_the_cap_and_the_newest_checkpoints(tmp_path):
    more = {"STINT_MAX_QUARANTINED": 0, "STINT_CHECKPOINT_EVERY": 2, "STEP_MS": 30}
    with endless(tmp_path, "arithmetic", **more) as job:
        wait_for_eviction(job)
    assert findings(job)[-1] == ("host2", "cross_check", "evict")
    assert job.events("command")[0]["step"] <= 20


@pytest.mark.parametrize(
    ("illness", "rank", "subject"),
    [
        ("weights", 0, "'weights'"),
        ("weights", "coordinator", "'weights'"),
        ("arithmetic", 1, "the result of `cross_check`"),
        ("nan_rank", 0, "whether a share's gradient is finite"),
    ],
)
def test_what_follows_a_rank_to_another_process_is_the_programs(tmp_path, illness, rank, subject):
    """`weights` strikes once in a process, so it does not recur when the steps are repeated. It
    waits for the whole world, since a newcomer could copy it and leave no majority."""
    job = refused(tmp_path, illness, SICK_RANK=rank, SICK_SIZE=4)
    assert f"differ in {subject}, {FOLLOWS_THE_RANK}" in job.output
    assert job.events("quarantine") == []


def test_launching_a_faulty_program_again_and_again_does_not_use_up_a_hosts_restarts(tmp_path):
    for _ in range(3):
        job = refused(tmp_path, "arithmetic", SICK_RANK=0)
    assert [each["remedy"] for each in job.events("finding")] == ["restart"] * 3


@pytest.mark.parametrize(("options", "rank"), [("-n 4 --min 4", 0), ("-n 3 --min 3", "last")])
def test_so_it_is_where_only_an_exchange_of_ranks_can_move_it(tmp_path, options, rank):
    job = refused(tmp_path, "arithmetic", options, SICK_RANK=rank, SICK_FROM=0)
    assert FOLLOWS_THE_RANK in job.output
    assert job.events("quarantine") == []


def test_a_cross_check_that_fails_twice_without_a_majority_ends_the_job(tmp_path):
    job = refused(tmp_path, "arithmetic", "-n 2", SICK_RANK=0)
    assert "`cross_check`, with no majority" in job.output
    assert findings(job) == []


def test_no_host_is_evicted_for_a_rank_that_goes_wrong_late_in_a_job_that_cannot_shrink(tmp_path):
    env = {"ILLNESS": "arithmetic", "SICK_RANK": 1, "STEPS": 10**8}
    with hosts(tmp_path, 3, "-n 3 --min 3 --checkpoint-every 10", "sick_job", env) as jobs:
        assert [job.wait() for job in jobs.values()] == [2] * 3
    assert FOLLOWS_THE_RANK in jobs["host0"].output
    assert jobs["host0"].events("quarantine") == []
