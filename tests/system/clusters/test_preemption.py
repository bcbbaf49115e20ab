"""Notices from a scheduler."""

import os
import signal
import time

import pytest

from launchers import hosts, hosts_of
from support import Job, checkpoints, each_step_once, paced, steps, stint_json

PROGRAM = paced(10**6, "--sharded")


def check_that_it_resumes(run_dir):
    last = max(steps(run_dir))
    assert [step for step, _ in checkpoints(run_dir)] == [last]
    assert stint_json("status", run_dir)["state"] == "preempted"
    with Job(run_dir, "-n 2", paced(last + 5, "--sharded")) as job:
        assert job.wait() == 0
    assert each_step_once(run_dir, last + 5)
    assert stint_json("status", run_dir)["state"] == "finished"
    assert stint_json("report", run_dir)["badput"]["between_restarts"] > 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_all_ranks_stop_at_one_step_and_ask_to_be_requeued(tmp_path, how):
    with hosts(tmp_path, 4, "-n 3", PROGRAM) as jobs:
        job = jobs["host0"]
        job.wait_for_training(3, step=10)
        job.wait_for(lambda: job.events("step")[-1].get("spares"))
        assert stint_json("status", tmp_path)["state"] == "running"
        for each in jobs.values():
            each.launcher.send_signal(how)
        assert [each.wait() for each in jobs.values()] == [85] * 4
    check_that_it_resumes(tmp_path)


def test_sigusr1_to_one_host_stops_them_all(tmp_path):
    with hosts(tmp_path, 2, "-n 2", PROGRAM) as jobs:
        jobs["host0"].wait_for_training(2, step=10)
        jobs["host1"].launcher.send_signal(signal.SIGUSR1)
        assert [each.wait() for each in jobs.values()] == [85] * 2
    check_that_it_resumes(tmp_path)


def test_a_job_stops_by_itself_before_its_time_limit(tmp_path):
    env = {"SLURM_JOB_END_TIME": time.time() + 16, "STINT_STOP_MARGIN": 8}
    with Job(tmp_path, "-n 2", PROGRAM, env) as job:
        assert job.wait() == 85
    assert "time is nearly up" in job.events("preemption")[0]["cause"]
    check_that_it_resumes(tmp_path)


def test_a_slurm_job_whose_steps_outlast_the_margin_stops_too(tmp_path):
    env = {"SLURM_JOB_ID": 5, "SLURM_JOB_END_TIME": time.time() + 5, "STINT_STOP_MARGIN": 2}
    squeue = tmp_path / "squeue"
    squeue.write_text("#!/bin/sh\nsleep 0.1\n")
    squeue.chmod(0o755)
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    program = "paced_job --steps 12 --step-ms 1200 --state-mib 1"
    with Job(tmp_path / "run", "-n 1", program, env) as job:
        assert job.wait() == 85


@pytest.mark.parametrize("rank", [0, 2])
def test_a_host_that_is_told_to_leave_hands_its_shard_over(tmp_path, rank):
    with hosts(tmp_path, 3, "-n 3", PROGRAM) as jobs:
        first = jobs["host0"].wait_for_training(3, step=10)
        name = first["members"][rank]["host"]
        leaver = jobs.pop(name)
        leaver.launcher.send_signal(signal.SIGTERM)
        assert leaver.wait() == 85
        job = next(iter(jobs.values()))
        assert name not in hosts_of(job.wait_for_training(2))
        last = stint_json("ctl", tmp_path, "stop")["step"]
        assert job.wait() == 0
    assert each_step_once(tmp_path, last)
    assert job.events("fault") == []
    assert job.events("restore")[-1]["source"] != "checkpoint"
