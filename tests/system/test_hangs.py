"""Ranks that are alive but do not get on, or that disagree about what to call."""

import signal

import pytest

from support import BACKEND, SLOWDOWN, Job, each_step_once, kill, paced, pids, run_to_end, steps


def culprits(job):
    return [each for fault in job.events("fault") for each in fault["culprits"]]


@pytest.mark.parametrize(("tensor", "fan_out"), [(1, 64), (2, 64), (2, 1)])
def test_the_hung_rank_is_named_and_not_those_that_wait_for_it(tmp_path, tensor, fan_out):
    """With a tensor axis, some wait for a rank that is itself only waiting."""
    script = {"STEPS": 40, "HANG_AT": 5, "TENSOR": tensor, "STINT_FAN_OUT": fan_out}
    job = run_to_end(
        tmp_path, f"-n 4 --min 4 --hang-timeout {2 * SLOWDOWN}", "scripted_job", script
    )
    first, *_, last = job.events("generation")
    (fault,) = job.events("fault")
    assert (fault["cause"], fault["culprits"]) == ("process hung", first["members"][3:])
    assert set(pids(first)) - set(pids(last)) == {pids(first)[3]}
    assert "its training thread hangs" in job.events("fatal")[0]["cause"]
    assert each_step_once(tmp_path, 40)


def test_the_timeout_follows_the_steps(tmp_path):
    """Otherwise this would take the 600 s that the hang timeout allows."""
    script = {"STEPS": 30, "HANG_AT": 20, "STINT_MIN_HANG_TIMEOUT": SLOWDOWN}
    job = run_to_end(tmp_path, f"-n 3 --heartbeat-timeout {2 * SLOWDOWN}", "scripted_job", script)
    assert culprits(job) == job.events("generation")[0]["members"][2:]


def test_work_between_two_steps_may_take_longer_than_the_steps_allow(tmp_path):
    script = {"STEPS": 12, "PAUSE_AFTER": 10, "PAUSE": 3 * SLOWDOWN}
    script |= {"STINT_MIN_HANG_TIMEOUT": 2 * SLOWDOWN, "STINT_HANG_FACTOR": 2}
    assert run_to_end(tmp_path, "-n 3", "scripted_job", script).events("fault") == []


def test_a_hang_between_two_steps_is_found_after_the_hang_timeout(tmp_path):
    script = {"STEPS": 12, "PAUSE_AFTER": 10, "PAUSE": 1000, "STINT_MIN_HANG_TIMEOUT": SLOWDOWN}
    options = f"-n 3 --hang-timeout {2 * SLOWDOWN} --heartbeat-timeout {2 * SLOWDOWN}"
    job = run_to_end(tmp_path, options, "scripted_job", script)
    assert culprits(job) == job.events("generation")[0]["members"][2:]
    assert "needs a section" in job.events("fatal")[0]["cause"]


def test_a_frozen_process_is_replaced_but_a_suspended_job_is_left_alone(tmp_path):
    options, program = f"--heartbeat-timeout {2 * SLOWDOWN}", paced(10**8)
    with (
        Job(tmp_path / "suspended", f"-n 1 {options}", program, shares_gpus=True) as suspended,
        Job(tmp_path / "run", f"-n 3 {options}", program, shares_gpus=True) as job,
    ):
        (sleeper,) = pids(suspended.wait_for_training(1))
        kill(sleeper, how=signal.SIGSTOP)
        first = job.wait_for_training(3)
        kill(pids(first)[1], how=signal.SIGSTOP)
        last = job.wait_for_training(3, after=first["generation"])
        assert set(pids(first)) - set(pids(last)) == {pids(first)[1]}
        assert f"process {pids(first)[1]} has been frozen" in job.output

        kill(sleeper, how=signal.SIGCONT)
        awake = suspended.wait_for_training(1, step=max(steps(suspended.run_dir)) + 5)
        assert pids(awake) == [sleeper]


@pytest.mark.parametrize("fan_out", [64, 1])
@pytest.mark.parametrize("declared", [0, 1])
def test_one_rank_may_take_long_in_a_section_that_it_declares(tmp_path, declared, fan_out):
    script = {"STEPS": 10, "PAUSE_AT": 5, "DECLARED": declared, "STINT_FAN_OUT": fan_out}
    job = run_to_end(tmp_path, f"-n 3 --hang-timeout {SLOWDOWN}", "scripted_job", script)
    assert culprits(job) == ([] if declared else job.events("generation")[0]["members"][2:])


def test_a_hang_of_all_ranks_is_noticed_and_costs_no_snapshot(tmp_path):
    script = {"STEPS": 20, "ALL_HANG_AT": 10, "FLAT": 1, "STINT_MAX_LOST_STEPS": 1}
    job = run_to_end(tmp_path, f"-n 2 --hang-timeout {SLOWDOWN}", "scripted_job", script)
    assert ["no collective or commit" in each["cause"] for each in job.events("fatal")] == [
        True
    ] * 2
    assert (job.events("restore")[-1]["source"], job.events("restore")[-1]["step"]) == (
        "snapshot",
        9,
    )


@pytest.mark.skipif(BACKEND == "cuda", reason="not here: NCCL's behaviour is undefined")
@pytest.mark.parametrize(
    ("odd", "calls"),
    [
        ("extra", ("barrier", "commit")),
        ("omits", ("broadcast(1 I32, root 0)", "commit")),
        ("root", ("broadcast(1 I32, root 0)", "broadcast(1 I32, root 1)")),
    ],
)
def test_ranks_that_call_different_collectives_are_shown_both(tmp_path, odd, calls):
    if BACKEND == "doubles" and odd == "root":
        pytest.skip("not here: the doubles end a process whose call meets another")
    script = {"STEPS": 10, "ODD_CALL_AT": 4, "ODD": odd}
    with Job(tmp_path, "-n 2 --hang-timeout 1", "scripted_job", script) as job:
        assert job.wait() == 2
    (error,) = (line for line in job.output.splitlines() if "error: " in line)
    assert all(f"called {call}" in error for call in calls), error
    assert each_step_once(tmp_path, 3)
