"""An operator's orders to a live or a stopped run: save, stop, evict, roll back and fork."""

import contextlib
import fcntl
import json
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import launchers
import stint_job
from stint_job import is_running
from support import (
    BIN,
    TINY_GPT,
    Job,
    checkpoints,
    contents,
    flip_byte,
    kill,
    paced,
    pids,
    run_to_end,
    stint,
    stint_json,
)

ENDLESS = paced(10**8, "--sharded")
NEVER_COMMITS = "paced_job --steps 2 --step-ms 1000000 --state-mib 6"
EXACT = f"{TINY_GPT} --exact --zero --sample 0 --validate-every 0 --checkpoint-every"
TRAINER = f"{EXACT} 20 --steps 1000000"
KEEP_ALL = "--keep-checkpoints 10000"


def refusal(*arguments):
    done = stint(*arguments)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    return done.stderr


def commands(job):
    return [(each["name"], each.get("step")) for each in job.events("command")]


def exported(checkpoint):
    with tempfile.TemporaryDirectory() as out:
        stint_json("checkpoint", "export", checkpoint, out)
        return contents(Path(out))


def first_checkpoints(job, count):
    job.wait_for_training(2)
    return job.wait_for(lambda: (found := checkpoints(job.run_dir))[count - 1 :] and found)


def weights_at_a_common_step(one, other, after):
    """A save can be skipped, so the step is not known in advance."""

    def probe():
        ours, theirs = (dict(checkpoints(job.run_dir)) for job in (one, other))
        return [(ours[step], theirs[step]) for step in ours if step in theirs and step > after]

    other.wait_for_training(1)
    return map(exported, one.wait_for(probe)[0])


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


def test_an_order_that_timed_out_is_not_carried_out_later(tmp_path):
    with Job(tmp_path, "-n 2 --heartbeat-timeout 60", ENDLESS) as job:
        first = job.wait_for_training(2)
        (other,) = set(pids(first)) - {first["coordinator_pid"]}
        kill(other, how=signal.SIGSTOP)
        done = stint("ctl", tmp_path, "stop", "--timeout", 0.3)
        assert (done.returncode, "lapses" in done.stderr) == (1, True)
        kill(other, how=signal.SIGCONT)
        job.wait_for_training(2, step=job.events("step")[-1]["step"] + 20)
    assert commands(job) == []


def test_an_order_that_times_out_once_it_is_begun_is_not_said_to_lapse(tmp_path):
    """A lease on the manifest holds up whoever opens it, as a stalled store would."""
    with Job(tmp_path, "-n 2 --heartbeat-timeout 60", ENDLESS) as job:
        job.wait_for_training(2)
        step = stint_json("ctl", tmp_path, "save")["step"]
        with (checkpoints(tmp_path)[0][1] / "manifest.json").open() as manifest:
            fcntl.fcntl(manifest, fcntl.F_SETSIG, signal.SIGURG)  # Which is ignored.
            fcntl.fcntl(manifest, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            done = stint("rollback", tmp_path, "--to", step, "--timeout", 2)
        assert (done.returncode, "may still carry it out" in done.stderr) == (1, True), done.stderr
        job.wait_for_training(2, after=1)
    assert commands(job) == [("save", step), ("rollback", step)]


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


@contextlib.contextmanager
def frozen(pid):
    kill(pid, how=signal.SIGSTOP)
    try:
        yield
    finally:
        kill(pid, how=signal.SIGCONT)


def handing_in(job, *order, timeout=60):
    """The command, once the job has its order. The caller must hold the commit up."""
    command = [BIN / "stint", *map(str, order), "--json", "--timeout", str(timeout)]
    sender = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    # It sleeps between two questions.
    job.wait_for(lambda: "nanosleep" in Path(f"/proc/{sender.pid}/wchan").read_text())
    return sender


def sleeps(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0])


@contextlib.contextmanager
def missing_the_answer(job, rank, *order):
    """The command hands its order in while `rank` holds the commit up, and is frozen within the
    block. After it, the dictionary has its status, its errors and what it printed."""
    answer = {}
    with contextlib.ExitStack() as stack:
        with frozen(rank["pid"]):
            sender = stack.enter_context(handing_in(job, *order))
            kill(sender.pid, how=signal.SIGSTOP)
        try:
            yield answer
        finally:
            kill(sender.pid, how=signal.SIGCONT)
        printed, errors = sender.communicate()
    answer.update(json.loads(printed or "{}"), status=sender.returncode, errors=errors)


def coordinator_last(generation):
    return sorted(generation["members"], key=lambda m: m["pid"] == generation["coordinator_pid"])


@pytest.mark.parametrize("successor", ["survives", "is restarted", "is frozen"])
def test_an_eviction_is_done_once_if_its_answer_leaves_with_the_coordinator(tmp_path, successor):
    options = "-n 2 --heartbeat-timeout 60"
    if successor == "is restarted":
        options += " --restart-processes"
    with launchers.hosts(tmp_path, 2, options, ENDLESS, {"STINT_JOIN_TIMEOUT": 3}) as jobs:
        stays, leaves = coordinator_last(jobs["host0"].wait_for_training(2))
        job = jobs[stays["host"]]
        with missing_the_answer(job, stays, "ctl", tmp_path, "evict", leaves["host"]) as answer:
            job.wait_for_training(1)
            if successor == "is frozen":
                kill(stays["pid"], how=signal.SIGSTOP)
    assert answer["status"] == 0, answer["errors"]
    assert commands(job) == [("evict", answer["step"])]


@pytest.mark.parametrize("damage", [None, "", "7x"])
def test_a_rollback_is_done_once_if_its_sender_then_finds_no_process(tmp_path, damage):
    with Job(tmp_path, "-n 2 --heartbeat-timeout 60 --restart-processes", ENDLESS) as job:
        first = job.wait_for_training(2)
        step = stint_json("ctl", tmp_path, "save")["step"]
        order = "rollback", tmp_path, "--to", step
        with (
            frozen(job.launcher.pid),
            missing_the_answer(job, coordinator_last(first)[0], *order) as answer,
        ):
            job.wait_for(lambda: not any(map(is_running, pids(first))))
            (receipt,) = tmp_path.glob("orders/done-*")
            if damage is not None:
                receipt.write_text(damage)
        job.wait_for_training(2, after=first["generation"])
        assert job.events("restore")[-1]["step"] == step
    assert commands(job) == [("save", step), ("rollback", step)]
    if damage is None:
        assert answer["status"] == 0, answer["errors"]
    else:
        assert f"was carried out, but its receipt, {receipt}, is damaged" in answer["errors"]


@pytest.mark.parametrize("order", ["save", "stop"])
def test_an_order_outlasts_the_restart_of_all_processes(tmp_path, order):
    with Job(tmp_path, "-n 2 --heartbeat-timeout 60 --restart-processes", ENDLESS) as job:
        first = job.wait_for_training(2)
        with contextlib.ExitStack() as stack:
            with frozen(job.launcher.pid):
                kill(coordinator_last(first)[0]["pid"], how=signal.SIGSTOP)
                sender = stack.enter_context(handing_in(job, "ctl", tmp_path, order))
                kill(sender.pid, how=signal.SIGSTOP)
                kill(*pids(first))
                job.wait_for(lambda: not any(map(is_running, pids(first))))
                before = sleeps(sender.pid)
                kill(sender.pid, how=signal.SIGCONT)
                # Finding that nobody is left takes it fewer sleeps than that.
                job.wait_for(lambda: sender.poll() is not None or sleeps(sender.pid) > before + 20)
            answer = sender.stdout.read()
        assert sender.returncode == 0
    assert commands(job) == [(order, json.loads(answer)["step"])]


def test_an_order_reaches_replacements_that_cannot_prove_the_old_processes_dead(tmp_path):
    elsewhere = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
    options = "-n 1 --heartbeat-timeout 4"
    with stint_job.Job(tmp_path, options, NEVER_COMMITS, wrapper=elsewhere) as job:
        job.wait_for(lambda: job.events("generation"))
        sender = handing_in(job, "ctl", tmp_path, "stop")
    with sender, Job(tmp_path, options, paced(10**8)) as job:
        printed, errors = sender.communicate()
        assert sender.returncode == 0, errors
        assert job.wait() == 0
    assert commands(job) == [("stop", json.loads(printed)["step"])]


@pytest.mark.parametrize(
    ("heartbeat", "timeout", "complaint"), [(1, 60, "were not replaced"), (60, 3, "may yet be")]
)
def test_an_order_to_a_job_that_dies_for_good_says_so(tmp_path, heartbeat, timeout, complaint):
    with Job(tmp_path, f"-n 1 --heartbeat-timeout {heartbeat}", NEVER_COMMITS) as job:
        job.wait_for(lambda: job.events("generation"))
        sender = handing_in(job, "ctl", tmp_path, "stop", timeout=timeout)
    _, errors = sender.communicate()
    assert (sender.returncode, complaint in errors) == (1, True), errors


def test_a_live_rollback_replays_to_the_bytes_of_an_undisturbed_run(tmp_path):
    with Job(tmp_path / "run", f"-n 2 {KEEP_ALL}", TRAINER) as job:
        (target, _), *_, (reached, _) = first_checkpoints(job, 3)
        stint_json("rollback", job.run_dir, "--to", target)
        job.wait_for_training(2, after=1)
        with Job(tmp_path / "calm", f"-n 1 {KEEP_ALL}", TRAINER) as calm:
            ours, theirs = weights_at_a_common_step(job, calm, after=reached)
    assert ours == theirs != {}
    assert [(e["source"], e["step"]) for e in job.events("restore")[1:]] == [("checkpoint", target)]
    assert (commands(job), job.events("fault")) == ([("rollback", target)], [])
    report = stint_json("report", job.run_dir)
    assert report["repeated_steps"] >= reached - target
    assert report["badput"]["repeated_work"] > 0


def test_a_rollback_that_skips_data_gives_the_bytes_of_a_fork_that_does(tmp_path):
    with Job(tmp_path / "run", f"-n 2 {KEEP_ALL}", TRAINER) as job:
        (target, base), (later, abandoned) = first_checkpoints(job, 2)[:2]
        skip = ["--skip-data", f"{7 * target + 10}:{7 * target + 500}"]
        stint_json("fork", base, tmp_path / "fork", *skip)
        stint_json("rollback", job.run_dir, "--to", target, *skip)
        kill(pids(job.wait_for_training(2, after=1))[1])
        with Job(tmp_path / "fork", f"-n 1 {KEEP_ALL}", TRAINER) as fork:
            ours, theirs = weights_at_a_common_step(job, fork, after=later)
    assert ours == theirs != {}
    losses = [e["loss"] for e in job.events("step") if e["step"] in (target + 1, target + 2)]
    assert (losses[0] == losses[2], losses[1] == losses[-1]) == (True, False)
    assert abandoned not in dict(checkpoints(job.run_dir)).values()


@pytest.mark.parametrize("delay", [0, 0.02, 0.1])
def test_killing_everything_straight_after_a_rollback_resumes_from_it(tmp_path, delay):
    """The snapshots of the abandoned steps outlive the job."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        variables = {"STINT_SNAPSHOT_MEMORY": f"{memory}/job"}
        program = paced(10**8, "--sharded --checkpoint-every 60")
        with Job(tmp_path, "-n 2", program, variables) as job:
            target = first_checkpoints(job, 2)[0][0]
            stint_json("rollback", tmp_path, "--to", target)
            time.sleep(delay)
        replayed = [e["step"] for e in job.events("step") if e["generation"] > 1]
        last = job.events("generation")[-1]["generation"]
        with Job(tmp_path, "-n 2", program, variables) as job:
            job.wait_for_training(2, after=last)
    assert target <= job.events("restore")[-1]["step"] <= max(replayed, default=target) + 1


def test_a_stopped_run_rolls_back_and_what_it_abandoned_is_never_a_fallback(tmp_path):
    for steps in (10, 20, 30):
        job = run_to_end(tmp_path, "-n 2", f"{EXACT} 0 --steps {steps}")
    before = contents(tmp_path)
    assert "these steps have: 10, 20, 30" in refusal("rollback", tmp_path, "--to", 15)
    for skip in "9:3", "", "7", "99999999999999999999:5":
        assert "not BEGIN:END" in refusal("rollback", tmp_path, "--to", 10, "--skip-data", skip)
    assert contents(tmp_path) == before

    stint_json("rollback", tmp_path, "--to", "000000000010")
    assert [step for step, _ in checkpoints(tmp_path)] == [10]
    assert stint_json("report", tmp_path)["repeated_steps"] == 20
    stint_json("rollback", tmp_path, "--to", 20)
    for each in (tmp_path / "generations").iterdir():
        each.unlink()
    run_to_end(tmp_path, "-n 3", f"{EXACT} 0 --steps 25")
    assert job.events("restore")[-1]["step"] == 20
    assert "these steps have: 10, 20, 25" in refusal("rollback", tmp_path, "--to", 30)

    for _, folder in checkpoints(tmp_path):
        next(folder.glob("*.safetensors")).unlink()
    assert list(tmp_path.glob("checkpoints/*step-*30/manifest.json"))
    with Job(tmp_path, "-n 1", f"{EXACT} 0 --steps 40") as job:
        assert job.wait() == 2
    assert "no checkpoint is sound" in job.output


def test_a_live_rollback_to_a_step_without_a_checkpoint_changes_nothing(tmp_path):
    with Job(tmp_path, "-n 2", ENDLESS) as job:
        job.wait_for_training(2)
        saved = stint_json("ctl", tmp_path, "save")["step"]
        assert f"these steps have: {saved}\n" in refusal("rollback", tmp_path, "--to", 10**7)
        job.wait_for_training(2, step=job.events("step")[-1]["step"] + 5)
    assert len(job.events("generation")) == 1
    assert "refused" in job.events("command")[-1]


@pytest.mark.parametrize("options", ["", "--restart-processes"])
def test_a_loop_rolls_itself_back(tmp_path, options):
    script = {"STEPS": 40, "FLAT": 1, "SPIKE_AT": 25, "STINT_CHECKPOINT_EVERY": 10}
    job = run_to_end(tmp_path, f"-n 3 {options}", "scripted_job", script)
    ((name, target),) = commands(job)[1:]
    assert "has no checkpoint" in job.events("command")[0]["refused"]
    assert (name, job.events("restore")[-1]["step"]) == ("rollback", target)
    assert job.events("result")[-1]["updates"] == 40
    assert stint_json("report", tmp_path)["repeated_steps"] == 25 - target


def test_a_fork_refuses_a_damaged_source_and_a_used_directory(tmp_path):
    run_to_end(tmp_path / "run", "-n 2", f"{EXACT} 0 --steps 3")
    ((_, source),) = checkpoints(tmp_path / "run")
    assert "is not empty" in refusal("fork", source, tmp_path / "run")
    assert "no manifest.json" in refusal("fork", tmp_path / "run", tmp_path / "new")
    flip_byte(shard := next(source.glob("*.safetensors")))
    assert str(shard) in refusal("fork", source, tmp_path / "new")
    assert contents(tmp_path / "new") == {}


def test_a_job_with_another_rendezvous_is_not_taken_for_a_stopped_one(tmp_path):
    (tmp_path / "key").write_text("5a" * 32)
    run, apart = tmp_path / "run", tmp_path / "apart"
    places = f"--rendezvous {tmp_path}/meeting --checkpoint-dir {apart} --key-file {tmp_path}/key"
    with Job(run, f"-n 2 {places}", ENDLESS) as job:
        job.wait_for_training(2)
        saved = stint_json("ctl", run, "save", *places.split()[:2])["step"]
        for folder in run, apart:
            assert "its --rendezvous, or --stopped" in refusal("rollback", folder, "--to", saved)
        stint_json("rollback", run, "--to", saved, *places.split())
        job.wait_for_training(2, after=1)
    assert job.events("restore")[-1]["step"] == saved


def test_a_job_that_was_taken_for_stopped_takes_the_rollback_at_its_next_checkpoint(tmp_path):
    """From another pid namespace, a suspended job looks like one on hosts that are gone."""
    program = paced(10**8, "--checkpoint-every 20")
    with Job(tmp_path, f"-n 1 --heartbeat-timeout 4 {KEEP_ALL}", program) as job:
        first = job.wait_for_training(1, step=50)
        target = job.wait_for(lambda: checkpoints(tmp_path))[0][0]
        kill(*pids(first), how=signal.SIGSTOP)
        elsewhere = ["unshare", "--map-root-user", "--pid", "--fork", BIN / "stint"]
        subprocess.run([*elsewhere, "rollback", tmp_path, "--to", str(target)], check=True)
        kill(*pids(first), how=signal.SIGCONT)
        job.wait_for_training(1, after=1)
    assert job.events("restore")[-1]["step"] == target


def test_a_rollback_to_a_damaged_checkpoint_can_be_replaced(tmp_path):
    for steps in (10, 20):
        run_to_end(tmp_path, "-n 1", f"{EXACT} 0 --steps {steps}")
    flip_byte(next(checkpoints(tmp_path)[0][1].glob("*.safetensors")))
    stint_json("rollback", tmp_path, "--to", 10)
    with Job(tmp_path, "-n 1", f"{EXACT} 0 --steps 30") as job:
        assert job.wait() == 2
    stint_json("rollback", tmp_path, "--to", 20)
    assert run_to_end(tmp_path, "-n 1", f"{EXACT} 0 --steps 30").events("restore")[-1]["step"] == 20


def test_a_live_job_refuses_a_checkpoint_that_it_could_not_load(tmp_path):
    run_to_end(tmp_path, "-n 1", "scripted_job", {"STEPS": 3})
    run_to_end(tmp_path, "-n 1 --allow-new more", "scripted_job", {"STEPS": 6, "EXTRA": "more"})
    with Job(tmp_path, "-n 2", "scripted_job", {"STEPS": 10**8, "EXTRA": "more"}) as job:
        job.wait_for_training(2)
        assert "lacks 'more'" in refusal("rollback", tmp_path, "--to", 3)


def test_skips_are_inherited_by_later_rollbacks_and_forks(tmp_path):
    def skipped(run):
        last = max(run.glob("checkpoints/history-*.json"))
        return [(each["begin"], each["end"]) for each in json.loads(last.read_text())["skipped"]]

    run, fork = tmp_path / "run", tmp_path / "fork"
    run_to_end(run, "-n 1", f"{EXACT} 0 --steps 10")
    stint_json("rollback", run, "--to", 10, "--skip-data", "500:900")
    run_to_end(run, "-n 1", f"{EXACT} 0 --steps 20")
    (tmp_path / "best").symlink_to(checkpoints(run)[-1][1])
    stint_json("fork", tmp_path / "best", fork, "--skip-data", "900:950")
    assert skipped(fork) == [(500, 950)]
    stint_json("rollback", fork, "--to", 20, "--skip-data", "0:5", "--stopped")
    assert skipped(fork) == [(0, 5), (500, 900)]
    stint_json("rollback", run, "--to", 10)
    assert skipped(run) == []


def test_a_stop_holds_for_the_replacements_of_a_job_that_dies_before_it_finishes(tmp_path):
    with Job(tmp_path, "-n 1", "scripted_job", {"STEPS": 10**8, "CRASH_AT_STOP": 1}) as job:
        job.wait_for_training(1)
        stint_json("ctl", tmp_path, "stop")
        assert job.wait() == 0
    assert "the planted crash" in job.output
    assert [each["status"] for each in job.events("finish")] == ["stopped"]
