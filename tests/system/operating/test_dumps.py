"""Dumps single out the rank that hangs."""

import json
import re
import signal
from pathlib import Path

import pytest

from support import Job, kill, paced, pids, run_to_end, stint, stint_json


def assert_singles_out_the_loop(summary):
    verdict, odd, *rest = summary.split("\n\n")
    assert verdict == "rank 3 stands out from the other 3"
    assert odd.startswith("rank 3: in its own code")
    assert "training thread:\n    spin_for_ever\n" in odd
    assert "about to spin" in odd
    assert "all_reduce(" in odd
    assert rest[0].startswith("ranks 0-2: waiting for all_reduce")
    assert "spin" not in rest[0]


def test_a_dump_names_the_function_that_a_rank_is_stuck_in(tmp_path):
    with Job(tmp_path, "-n 4", "scripted_job", {"STEPS": 10, "SPIN_AT": 3}) as job:
        job.wait_for(lambda: "about to spin" in job.output)
        job.wait_for(lambda: "ranks 0-2: waiting" in stint("ctl", tmp_path, "dump").stdout)
        assert_singles_out_the_loop(stint("ctl", tmp_path, "dump").stdout)
        dump = stint_json("ctl", tmp_path, "dump")
    assert [(each["rank"], each["step"]) for each in dump["ranks"]] == [(r, 2) for r in range(4)]
    assert json.loads((Path(dump["path"]) / "rank-00003.json").read_text()) == dump["ranks"][3]
    assert job.events("command")[-1]["path"] == dump["path"]
    assert job.events("fault") == []


@pytest.mark.parametrize("options", ["--min 4", "--restart-processes"])
def test_a_hang_leaves_a_dump_and_prints_it(tmp_path, options):
    script = {"STEPS": 10, "SPIN_AT": 3}
    job = run_to_end(tmp_path, f"-n 4 --hang-timeout 3 {options}", "scripted_job", script)
    summary = (tmp_path / "dumps/gen-00000001-hang/summary.txt").read_text()
    assert_singles_out_the_loop(summary)
    assert re.sub(r"  end of standard error:\n(    .*\n)*", "", summary) in job.output
    holders = [f for f in tmp_path.rglob("*") if f.is_file() and b"about to spin" in f.read_bytes()]
    assert {(f.parent.parent.name, f.stat().st_mode & 0o077) for f in holders} == {("dumps", 0)}


def test_a_frozen_rank_stands_out_and_a_dump_disturbs_nobody(tmp_path):
    with Job(tmp_path, "-n 3 --heartbeat-timeout 120", paced(10**8)) as job:
        first = job.wait_for_training(3)
        for _ in range(10):
            stint_json("ctl", tmp_path, "dump")
        kill(pids(first)[1], how=signal.SIGSTOP)
        assert "rank 1: no answer" in stint("ctl", tmp_path, "dump").stdout
        kill(pids(first)[1], how=signal.SIGCONT)
        job.wait_for_training(3, step=job.events("step")[-1]["step"] + 5)
    assert len(job.events("generation")) == 1


def test_stacks_can_be_turned_off(tmp_path):
    with Job(tmp_path, "-n 1", paced(10**8), {"STINT_DUMP_STACKS": 0}) as job:
        status = Path(f"/proc/{pids(job.wait_for_training(1))[0]}/status")
        assert stint_json("ctl", tmp_path, "dump")["ranks"][0]["threads"] == []
        caught = int(status.read_text().split("SigCgt:")[1].split()[0], 16)
    assert caught >> (signal.SIGRTMAX - 4) & 1 == 0
