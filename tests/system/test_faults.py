"""Real processes are killed and frozen. The programs check their own state after each restore."""

import contextlib
import random
import shutil
import signal
import time

import pytest

from stint_job import is_running
from support import (
    SLOWDOWN,
    Job,
    checkpoints,
    each_step_once,
    kill,
    paced,
    pids,
    run_to_end,
    steps,
    stint,
    stint_json,
)


@pytest.mark.parametrize("rank", range(4))
@pytest.mark.parametrize("program", [paced(150), "callback_trainer 400"], ids=["loop", "callbacks"])
def test_survivors_of_any_rank_keep_their_pids_and_repeat_nothing(tmp_path, program, rank):
    with Job(tmp_path, "-n 4", program) as job:
        first = job.wait_for_training(4, step=10)
        victim = first["members"][rank]
        kill(victim["pid"])
        assert job.wait() == 0
    last = job.events("generation")[-1]
    assert len(last["members"]) == 4
    assert set(pids(first)) - set(pids(last)) == {victim["pid"]}
    assert [(f["cause"], f["culprits"]) for f in job.events("fault")] == [
        ("process died", [victim])
    ]
    assert job.events("restore")[-1]["source"] == "peers"
    recovery = stint_json("report", tmp_path)["recoveries"][0]
    assert recovery["generation"] == job.events("generation")[1]["generation"]
    assert min(recovery["detection_s"], recovery["regrouping_s"]) > 0
    assert each_step_once(tmp_path, job.events("finish")[-1]["step"])
    assert not any(map(is_running, pids(last)))


@pytest.mark.parametrize(("seed", "fan_out"), [(1, 64), (2, 64), (3, 2), (4, 1)])
@pytest.mark.parametrize(
    "program",
    [
        "paced_job --steps 100000000 --step-ms 0 --state-mib 2 --checkpoint-every 20",
        pytest.param("callback_trainer 100000000", marks=pytest.mark.by_hand),
    ],
    ids=["loop", "callbacks"],
)
def test_kills_at_random_moments(tmp_path, program, seed, fan_out):
    """Steps are so short that most kills land in a collective, a vote or a recovery."""
    chance = random.Random(seed)
    variables = {
        "STINT_FAN_OUT": fan_out,
        "STINT_RESIZE_COMMUNICATORS": seed % 2,
        "DOUBLES_PEER_LOSS": ["silence", "garbage", "error"][seed % 3],
        "DOUBLES_NCCL_VERSION": 22707 if seed == 4 else 23007,
    }
    with Job(tmp_path, "-n 5", program, variables) as job:
        killed = set()
        generation = job.wait_for_training(5)
        while len(killed) < 25:
            first = chance.choice([generation["coordinator_pid"], *pids(generation)])
            for pid in {first, *chance.sample(job.processes(), chance.randint(0, 1))}:
                time.sleep(chance.uniform(0, 0.02))
                kill(pid)
                killed.add(pid)
            while killed & set(pids(generation)):
                generation = job.wait_for_training(5, after=generation["generation"])
        assert {c["pid"] for fault in job.events("fault") for c in fault["culprits"]} <= killed
        assert job.events("waiting") == []  # Nobody had to sit out a timeout.
    logged = steps(tmp_path)
    assert set(logged) == set(range(1, max(logged) + 1))
    # In a deeper tree, a verdict can die with the coordinator and all of its children.
    double_deaths = [each for each in job.events("fault") if len(each["culprits"]) > 1]
    assert len(logged) - max(logged) <= (len(double_deaths) if fan_out < 64 else 0)


@pytest.mark.parametrize("delay", [0, 0.003, 0.006, 0.01, 0.02, 0.04])
def test_a_kill_while_the_job_starts_or_finishes(tmp_path, delay):
    with Job(tmp_path, "-n 3 --min 3", "scripted_job", {"STEPS": 60}) as job:
        job.wait_for(lambda: len(job.processes()) == 3)
        time.sleep(delay)
        kill(job.processes()[0])
        coordinator = job.wait_for_training(3, step=58)["coordinator_pid"]
        time.sleep(delay)
        with contextlib.suppress(ProcessLookupError):
            kill(coordinator)
        assert job.wait() == 0
    assert each_step_once(tmp_path, 60)
    assert stint_json("checkpoint", "list", tmp_path)[-1]["step"] == 60


def test_without_respawn_the_job_shrinks_to_one(tmp_path):
    with Job(tmp_path, "-n 3 --no-respawn", paced(100)) as job:
        for ranks in (3, 2):
            kill(job.wait_for_training(ranks)["coordinator_pid"])
        assert job.wait() == 0
    assert [len(g["members"]) for g in job.events("generation")] == [3, 2, 1]
    assert each_step_once(tmp_path, 100)
    assert stint_json("report", tmp_path)["badput"]["missing_ranks"] > 1


def test_at_the_minimum_survivors_wait_for_the_replacement(tmp_path):
    with Job(tmp_path, "-n 3 --min 3", paced(100)) as job:
        kill(pids(job.wait_for_training(3))[1])
        assert job.wait() == 0
    assert [len(g["members"]) for g in job.events("generation")] == [3, 3]
    assert each_step_once(tmp_path, 100)


def test_deaths_at_one_moment_are_one_change(tmp_path):
    with Job(tmp_path, "-n 5 --no-respawn", paced(100)) as job:
        first = job.wait_for_training(5)
        others = [pid for pid in pids(first) if pid != first["coordinator_pid"]]
        victims = {first["coordinator_pid"], *others[2:]}
        kill(*victims, how=signal.SIGSTOP)
        kill(*victims)
        assert job.wait() == 0
    (fault,) = job.events("fault")
    assert {each["pid"] for each in fault["culprits"]} == victims
    assert [len(each["members"]) for each in job.events("generation")] == [5, 2]


@pytest.mark.parametrize("layout", ["", "--sharded"])
def test_below_the_minimum_the_job_saves_what_it_has_and_waits(tmp_path, layout):
    program = paced(300, layout)
    with Job(tmp_path, "-n 3 --min 3 --no-respawn", program, shares_gpus=True) as job:
        first = job.wait_for_training(3, step=20)
        kill(first["coordinator_pid"])
        saved, folder = job.wait_for(lambda: checkpoints(tmp_path))[-1]
        assert stint("checkpoint", "verify", folder).returncode == 0
        assert max(steps(tmp_path)) - saved <= (32 if layout else 1)
        assert len(job.events("generation")) == 1
        copy = tmp_path / "elsewhere/checkpoints" / folder.name
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(".*", "receipts"))

        run_to_end(tmp_path, "-n 3 --min 3 --processes 1", program)
        assert job.wait() == 0
    assert len(set(pids(first)) & set(pids(job.events("generation")[-1]))) == 2
    resumed = run_to_end(tmp_path / "elsewhere", "-n 2", paced(max(steps(tmp_path)), layout))
    assert resumed.events("restore")[0]["step"] == saved


def test_a_job_that_stays_below_its_minimum_fails_in_the_end(tmp_path):
    patience = {"STINT_REGROUP_TIMEOUT": 3 * SLOWDOWN}
    with Job(tmp_path, "-n 2 --min 2 --no-respawn", paced(10000), patience) as job:
        kill(pids(job.wait_for_training(2))[1])
        assert job.wait() == 1
    assert "only 1 of 2 ranks are here" in job.output


@pytest.mark.parametrize(("cue", "words"), [("ALWAYS_THROW_AT", "fault"), ("CRASH_AT", "crash")])
def test_a_fault_that_recurs_ends_the_job_with_its_own_words(tmp_path, cue, words):
    with Job(tmp_path, "-n 2", "scripted_job", {"STEPS": 20, cue: 5, "FLAT": 1}) as job:
        assert job.wait() == 1
    assert f"the planted {words}" in job.output.splitlines()[-1]
    assert max(steps(tmp_path)) == 4


def test_a_spare_takes_the_vacant_rank_and_nobody_moves(tmp_path):
    with Job(tmp_path, "-n 3 --spares 1 --no-respawn", paced(200)) as job:
        first = job.wait_for_training(3, step=60)
        (spare,) = set(job.processes()) - set(pids(first))
        victim = next(pid for pid in pids(first) if pid != first["coordinator_pid"])
        kill(victim)
        assert job.wait() == 0
    assert pids(job.events("generation")[1]) == [spare if p == victim else p for p in pids(first)]


def test_a_second_launch_waits_as_spares_and_ends_with_the_job(tmp_path):
    with Job(tmp_path, "-n 2", paced(300)) as job:
        job.wait_for_training(2)
        run_to_end(tmp_path, "-n 2", paced(300))
        assert job.wait() == 0
    assert len(job.events("generation")) == 1


@pytest.mark.parametrize("coordinator", [True, False])
def test_a_frozen_rank_is_left_behind_and_healed_when_it_wakes(tmp_path, coordinator):
    with Job(tmp_path, f"-n 3 --heartbeat-timeout {SLOWDOWN}", paced(400)) as job:
        first = job.wait_for_training(3)
        victim = next(p for p in pids(first) if (p == first["coordinator_pid"]) == coordinator)
        kill(victim, how=signal.SIGSTOP)
        job.wait_for_training(2)
        kill(victim, how=signal.SIGCONT)
        assert job.wait() == 0
    (fault,) = job.events("fault")
    assert (fault["cause"], fault["culprits"][0]["pid"]) == ("process went silent", victim)
    assert set(pids(job.events("generation")[-1])) == set(pids(first))
    assert set(steps(tmp_path)) == set(range(1, 401))


def test_a_torn_update_is_healed_and_never_a_source(tmp_path):
    job = run_to_end(tmp_path, "-n 3", "scripted_job", {"STEPS": 20, "THROW_AT": 5})
    assert [(r["source"], r["step"]) for r in job.events("restore")][1:] == [("peers", 5)]


def test_one_rank_can_make_all_skip_an_update(tmp_path):
    job = run_to_end(tmp_path, "-n 3", "scripted_job", {"STEPS": 10, "SKIP_AT": 4})
    assert [s["step"] for s in job.events("step") if s.get("status") == "skipped"] == [4]
    assert job.events("result")[0]["updates"] == 9


def test_a_tensor_parallel_shard_is_healed_from_its_replica(tmp_path):
    script = {"STEPS": 150, "TENSOR": 2, "EXTRA": "offloaded"}
    with Job(tmp_path, "-n 4 --min 4", "scripted_job", script) as job:
        kill(pids(job.wait_for_training(4, step=10))[1])
        assert job.wait() == 0
    assert job.events("restore")[-1]["source"] == "peers"
    assert each_step_once(tmp_path, 150)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_broken_replica_is_dropped_and_its_healthy_rank_waits_as_a_spare(tmp_path, rank):
    """Its shard of the flat matrix is still needed."""
    script = {"STEPS": 150, "TENSOR": 2, "FLAT": 1}
    with Job(tmp_path, "-n 6 --no-respawn", "scripted_job", script, shares_gpus=True) as job:
        before = pids(job.wait_for_training(6, step=10))
        kill(before[rank])
        shrunk = job.wait_for_training(4)
        replica = rank // 2 * 2
        assert pids(shrunk) == [*before[:replica], *before[4:], *before[replica + 2 : 4]]
        assert shrunk["spares"] == 1
        run_to_end(tmp_path, "-n 6 --processes 1", "scripted_job", script)
        assert job.wait() == 0
    assert set(before) - set(pids(job.events("generation")[-1])) == {before[rank]}
    assert [each["source"] for each in job.events("restore")[1:]] == ["snapshot"] * 2


@pytest.mark.parametrize(
    ("script", "ranks", "fewer"), [({"TENSOR": 2, "EXPERTS": 3}, 12, 6), ({"EVEN": 1}, 4, 2)]
)
def test_the_world_shrinks_to_a_legal_size(tmp_path, script, ranks, fewer):
    with Job(tmp_path, f"-n {ranks} --no-respawn", "scripted_job", {"STEPS": 40} | script) as job:
        kill(pids(job.wait_for_training(ranks, step=3))[1])
        assert job.wait() == 0
    assert [len(each["members"]) for each in job.events("generation")] == [ranks, fewer]
    assert stint("checkpoint", "verify", checkpoints(tmp_path)[-1][1]).returncode == 0


@pytest.mark.parametrize(("every", "source"), [(20, "checkpoint"), (0, "initial values")])
def test_without_snapshots_a_lost_shard_sends_the_survivors_back(tmp_path, every, source):
    program = paced(200, f"--sharded --checkpoint-every {every}")
    with Job(tmp_path, "-n 3", program, {"STINT_SNAPSHOTS": 0}) as job:
        first = job.wait_for_training(3, step=50)
        job.wait_for(lambda: not every or stint_json("checkpoint", "list", tmp_path))
        kill(pids(first)[0])
        assert job.wait() == 0
    assert job.events("restore")[1]["source"] == source
    assert set(pids(first)[1:]) < set(pids(job.events("generation")[-1]))
    assert stint_json("report", tmp_path)["repeated_steps"] == len(steps(tmp_path)) - 200


def test_starting_afresh_rewinds_the_small_values(tmp_path):
    script = {"STEPS": 100, "FLAT": 1, "STINT_SNAPSHOTS": 0}
    with Job(tmp_path, "-n 2 --no-respawn", "scripted_job", script) as job:
        kill(pids(job.wait_for_training(2, step=5))[1])
        assert job.wait() == 0
    assert job.events("restore")[-1]["source"] == "initial values"
    assert job.events("result")[0]["updates"] == 100
