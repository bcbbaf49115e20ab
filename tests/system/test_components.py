"""Jobs with other components than the standard ones."""

import signal
from pathlib import Path

from support import Job, checkpoints, kill, pids, run_to_end, stint

ENDLESS = {"STEPS": 10**8}


def threads_of(pid):
    return {path.read_text().strip() for path in Path(f"/proc/{pid}/task").glob("*/comm")}


def test_a_component_of_the_programs_stops_the_run_at_one_step_on_any_ranks(tmp_path):
    job = run_to_end(tmp_path, "-n 3", "own_component", ENDLESS)
    (converged,) = job.events("converged")
    assert job.events("step")[-1]["good_steps"] == 20
    assert job.events("finish")[0]["status"] == "stopped"
    assert checkpoints(tmp_path)[-1][0] == converged["step"] == job.events("step")[-1]["step"]


def test_checkpoints_alone_survive_a_kill_and_cost_no_other_thread(tmp_path):
    with Job(tmp_path, "-n 2 --min 2 --checkpoint-every 50", "checkpoints_alone", ENDLESS) as job:
        first = job.wait_for_training(2, step=200)
        job.wait_for(lambda: checkpoints(tmp_path))
        left_out = {"stint-watchdog", "stint-health", "stint-digest", "stint-snapshot"}
        threads = threads_of(pids(first)[0])
        assert "stint-save" in threads
        assert not threads & left_out

        kill(pids(first)[1])
        job.wait_for_training(2, after=first["generation"])
        assert job.events("restore")[-1]["source"] == "checkpoint"

        refused = stint("ctl", tmp_path, "save")
        assert (refused.returncode, "no commands component" in refused.stderr) == (2, True)
        job.launcher.send_signal(signal.SIGINT)
        assert job.wait() == 130
    assert checkpoints(tmp_path)[-1][0] == job.events("step")[-1]["step"]
    assert "y = 3x + 1" in run_to_end(tmp_path / "whole", "-n 2", "checkpoints_alone").output


def test_a_process_with_other_components_cannot_join(tmp_path):
    with Job(tmp_path, "-n 1 --heartbeat-timeout 1", "checkpoints_alone", ENDLESS) as job:
        job.wait_for_training(1)
        with Job(tmp_path, "-n 1 --heartbeat-timeout 1", "own_component", ENDLESS) as other:
            assert other.wait() == 2
    assert "components" in other.output


def test_a_hook_that_throws_loses_no_step(tmp_path):
    variables = {"STEPS": 100, "SLIP": "talkative", "HOOK_THROWS_AT": 30}
    with Job(tmp_path, "-n 1", "plain_job", variables) as job:
        assert job.wait() == 2
    assert checkpoints(tmp_path)[-1][0] == 30


def test_an_agreement_that_a_join_cuts_short_costs_no_save(tmp_path):
    """A save is due at every step, so each has an event: durable, or skipped."""
    variables = ENDLESS | {"SLIP": "talkative"}
    with Job(tmp_path, "-n 2 --checkpoint-every 1", "plain_job", variables) as job:
        first = job.wait_for_training(2)
        kill(next(pid for pid in pids(first) if pid != first["coordinator_pid"]))
        joined = job.wait_for_training(2, after=first["generation"])
        stint("ctl", tmp_path, "stop")
        assert job.wait() == 0
    restores = [each for each in job.events("restore") if each["source"] == "peers"]
    assert restores[-1]["generation"] == joined["generation"]
    assert restores[-1]["step"] in [each["step"] for each in job.events("checkpoint")]


def test_a_join_without_healing_or_snapshots_repeats_no_step(tmp_path):
    options = "-n 2 --processes 1 --checkpoint-every 0"
    variables = ENDLESS | {"STINT_JOIN_TIMEOUT": 0.1}
    with Job(tmp_path, options, "checkpoints_alone", variables) as job:
        alone = job.wait_for_training(1, step=50)
        with Job(tmp_path, options, "checkpoints_alone", variables):
            job.wait_for_training(2, after=alone["generation"])
    last_alone = [each for each in job.events("step") if each["generation"] == alone["generation"]]
    joined = job.events("restore")[1]
    assert (joined["source"], joined["step"]) == ("checkpoint", last_alone[-1]["step"])
