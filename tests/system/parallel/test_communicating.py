"""An update that communicates, through faults. muon_job checks its state after every restore."""

import random

import pytest

from support import Job, checkpoints, each_step_once, kill, pids, run_to_end, stint

# So that nothing but the undo copy can give a survivor its last step.
BARE = {"STINT_SNAPSHOTS": 0}


def restores(job):
    return [(each["step"], each["source"]) for each in job.events("restore")]


@pytest.mark.parametrize("named", [0, 1])
@pytest.mark.parametrize("point", range(5))
def test_survivors_of_a_kill_inside_it_hold_the_last_step(tmp_path, point, named):
    script = {"STEPS": 12, "STOP_AT": 6, "POINT": point, "NAMED": named, "OWN_LOOP": named}
    job = run_to_end(tmp_path, "-n 3 --no-respawn", "muon_job", BARE | script)
    assert restores(job) == [(0, "initial values"), (5, "own memory")]
    assert each_step_once(tmp_path, 12)
    assert [step for step, _ in checkpoints(tmp_path)] == [12]


def test_a_kill_inside_the_first_step_leaves_the_initial_values(tmp_path):
    script = {"STEPS": 3, "STOP_AT": 1, "POINT": 3}
    job = run_to_end(tmp_path, "-n 3 --no-respawn", "muon_job", BARE | script)
    assert [step for step, _ in restores(job)] == [0, 0]


@pytest.mark.parametrize("named", [0, 1])
def test_kills_at_any_time_cost_no_step_and_newcomers_are_healed(tmp_path, named):
    with Job(tmp_path, "-n 3", "muon_job", BARE | {"STEPS": 10**6, "NAMED": named}) as job:
        generation = job.wait_for_training(3, step=3)
        for _ in range(4):
            kill(random.choice(pids(generation)))
            generation = job.wait_for_training(3, after=generation["generation"])
        assert stint("ctl", tmp_path, "stop").returncode == 0
        assert job.wait() == 0
    assert {source for _, source in restores(job)[1:]} <= {"own memory", "peers"}


@pytest.mark.parametrize("point", [2, 4])
def test_a_survivor_that_cannot_go_on_saves_the_last_step(tmp_path, point):
    """At point 4 it has finished the update, and waits in a vote that it cannot settle alone."""
    script = BARE | {"STEPS": 12, "STOP_AT": 6, "POINT": point}
    options = "-n 2 --min 2 --heartbeat-timeout 2"
    with Job(tmp_path, f"{options} --no-respawn", "muon_job", script) as job:
        assert job.wait_for(lambda: job.events("step") and checkpoints(tmp_path))[-1][0] == 5
    assert restores(run_to_end(tmp_path, options, "muon_job", script))[-1] == (5, "checkpoint")


def test_an_exception_inside_it_saves_the_last_step(tmp_path):
    script = BARE | {"STEPS": 12, "STOP_AT": 6, "POINT": 3, "STOP": "throws"}
    job = run_to_end(tmp_path, "-n 1", "muon_job", script)
    assert restores(job)[-1] == (5, "checkpoint")


@pytest.mark.parametrize("named", [0, 1])
def test_a_skipped_step_runs_no_part_of_it(tmp_path, named):
    job = run_to_end(tmp_path, "-n 2", "muon_job", {"STEPS": 5, "SKIP_AT": 3, "NAMED": named})
    assert [each["step"] for each in job.events("step") if "status" in each] == [3]


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        ("plain", "the update calls all_reduce on the world"),
        ("mixed", "a communicating commit"),
        ("omits", "a communicating update has changed 'muon.momentum'"),
        ("omits_gathered", "a communicating update has changed 'muon.direction'"),
    ],
)
def test_an_update_that_could_not_be_undone_is_refused(tmp_path, slip, words):
    with Job(tmp_path, "-n 2", "muon_job", {"STEPS": 12, "SLIP": slip}) as job:
        assert job.wait() == 2
    assert words in job.output
    assert len(job.events("step")) <= 1
