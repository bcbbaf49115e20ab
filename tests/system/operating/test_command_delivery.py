"""What becomes of a command when it times out, or the processes that hold it go."""

import contextlib
import fcntl
import json
import signal
import subprocess
from pathlib import Path

import pytest

import launchers
import stint_job
from steering import ENDLESS, commands
from stint_job import is_running
from support import (
    BIN,
    Job,
    checkpoints,
    kill,
    paced,
    pids,
    stint,
    stint_json,
)

NEVER_COMMITS = "paced_job --steps 2 --step-ms 1000000 --state-mib 6"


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
            (receipt,) = tmp_path.glob("orders/done/*")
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


def test_a_stop_holds_for_the_replacements_of_a_job_that_dies_before_it_finishes(tmp_path):
    with Job(tmp_path, "-n 1", "scripted_job", {"STEPS": 10**8, "CRASH_AT_STOP": 1}) as job:
        job.wait_for_training(1)
        stint_json("ctl", tmp_path, "stop")
        assert job.wait() == 0
    assert "the planted crash" in job.output
    assert [each["status"] for each in job.events("finish")] == ["stopped"]
