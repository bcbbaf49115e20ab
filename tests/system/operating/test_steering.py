"""An operator's orders to a live run: save, stop and evict."""

import contextlib
import re

from steering import ENDLESS, commands, refusal
from support import (
    Job,
    checkpoints,
    contents,
    paced,
    run_to_end,
    stint,
    stint_json,
)


def test_save_and_stop_act_at_one_step_and_the_run_resumes_there(tmp_path):
    with Job(tmp_path, "-n 3 --spares 1", ENDLESS) as job:
        job.wait_for_training(3, step=5)
        saved = stint_json("ctl", tmp_path, "save")["step"]
        assert [step for step, _ in checkpoints(tmp_path)] == [saved]
        stopped = stint_json("ctl", tmp_path, "stop")["step"]
        assert [step for step, _ in checkpoints(tmp_path)] == [saved, stopped]
        assert job.wait() == 0
    assert commands(job) == [("save", saved), ("stop", stopped)]
    assert job.events("step")[-1]["step"] == stopped
    assert (len(job.events("generation")), job.events("finish")[0]["status"]) == (1, "stopped")
    resumed = run_to_end(tmp_path, "-n 2", paced(stopped + 3, "--sharded"))
    assert resumed.events("restore")[-1]["step"] == stopped


def test_the_status_gives_a_step_only_for_orders_that_have_one(tmp_path):
    with Job(tmp_path, "-n 2", ENDLESS) as job:
        job.wait_for_training(2)
        saved = stint_json("ctl", tmp_path, "save")["step"]
        stint_json("ctl", tmp_path, "dump")
        status = stint("status", tmp_path).stdout
    assert re.search(rf"save, ordered by .*: step {saved}$", status, re.MULTILINE)
    assert re.search(r"dump, ordered by [^:]*$", status, re.MULTILINE)


def test_a_save_that_fails_says_so(tmp_path):
    with Job(tmp_path, "-n 2", ENDLESS) as job:
        job.wait_for_training(2)
        (tmp_path / "checkpoints").rmdir()
        (tmp_path / "checkpoints").touch()
        done = stint("ctl", tmp_path, "save")
    assert (done.returncode, "failed" in done.stderr) == (1, True)


def test_a_job_that_is_not_running_says_so(tmp_path):
    """Waiting for any timeout would take longer than the tests allow a command."""
    (tmp_path / "never").mkdir()
    run_to_end(tmp_path / "finished", "-n 2", paced(3))
    with Job(tmp_path / "killed", "-n 2 --heartbeat-timeout 10000", ENDLESS) as job:
        job.wait_for_training(2)
    before = contents(tmp_path)
    for run, why in ("never", "no generation"), ("finished", "finished"), ("killed", "are gone"):
        for action in ["save"], ["stop"], ["dump"], ["evict", "host"]:
            message = refusal("ctl", tmp_path / run, *action)
            assert ("is not running" in message, why in message) == (True, True)
    assert contents(tmp_path) == before


def test_an_order_needs_the_secret(tmp_path):
    right, wrong, run = tmp_path / "right", tmp_path / "wrong", tmp_path / "run"
    right.write_text("the secret of this job")
    wrong.write_text("the secret of another job")
    with Job(run, f"-n 2 --secret-file {right}", ENDLESS) as job:
        job.wait_for_training(2)
        assert "give it with --secret-file" in refusal("ctl", run, "stop")
        for order in ["ctl", run, "stop"], ["ctl", run, "dump"], ["rollback", run, "--to", 1]:
            assert "check the secret" in refusal(*order, "--secret-file", wrong)
        assert (commands(job), len(job.events("rejected")) > 0) == ([], True)
        stint_json("ctl", run, "stop", "--secret-file", right)
        assert job.wait() == 0


def test_an_evicted_host_loses_no_step_and_stays_out_until_it_is_released(tmp_path):
    def launch(host):
        variables = {"STINT_HOST": host, "STINT_REPLICATE_EVERY": 30, "STINT_JOIN_TIMEOUT": 3}
        return stack.enter_context(Job(tmp_path, "-n 4 --processes 2", ENDLESS, variables))

    def hosts(generation):
        return {each["host"] for each in generation["members"]}

    with contextlib.ExitStack() as stack:
        job, other = launch("a"), launch("b/1")
        job.wait_for_training(4, step=5)
        assert "some on 'a', 'b/1'" in refusal("ctl", tmp_path, "evict", "c")
        step = stint_json("ctl", tmp_path, "evict", "b/1")["step"]
        assert hosts(job.wait_for_training(2)) == {"a"}
        assert job.events("restore")[-1]["step"] == step
        assert "all ranks are on a" in refusal("ctl", tmp_path, "evict", "a")
        other.wait_for(lambda: "b/1 is in quarantine" in other.output)
        stint_json("ctl", tmp_path, "stop")
        assert (job.wait(), other.wait()) == (0, 0)

        stopped = job.events("generation")[-1]["generation"]
        job, other = launch("a"), launch("b/1")
        assert hosts(job.wait_for_training(2, after=stopped)) == {"a"}
        assert "not in quarantine" in refusal("ctl", tmp_path, "unquarantine", "a")
        stint_json("ctl", tmp_path, "unquarantine", "b/1")
        assert hosts(job.wait_for_training(4)) == {"a", "b/1"}
        # Before the launchers are killed: the second may repeat steps once the first has gone.
        assert stint_json("report", tmp_path)["repeated_steps"] == 0
    assert [name for name, _ in commands(job)] == ["evict", "evict", "stop", "unquarantine"]
