"""examples/libtorch, whose model has dropout, batch norm, AdamW and a scheduler.

It seeds the generator only once.
"""

import re
import subprocess

import pytest

from chaos import last_checkpoint
from stint_job import BIN
from support import BACKEND, Job, each_step_once, kill, pids, run_to_end

pytestmark = pytest.mark.skipif(not (BIN / "libtorch_plain").exists(), reason="it needs LibTorch")

STEPS = 600
PROGRAM = f"libtorch_elastic {STEPS}"
ENV = {"OMP_NUM_THREADS": 1, "STINT_CHECKPOINT_EVERY": 50}


def accuracy(output):
    return float(re.findall(r"accuracy (\S+)", output)[-1])


@pytest.mark.skipif(BACKEND != "host", reason="not here: the plain loop is on the CPU")
def test_on_one_rank_it_learns_what_the_plain_loop_does(tmp_path):
    plain = subprocess.check_output([BIN / "libtorch_plain", "60"], env={"OMP_NUM_THREADS": "1"})
    elastic = run_to_end(tmp_path, "-n 1", "libtorch_elastic 60", ENV)
    assert accuracy(elastic.output) == accuracy(plain.decode()) < 1


def test_kills_and_a_restart_leave_the_bytes_of_an_undisturbed_run(tmp_path):
    calm = run_to_end(tmp_path / "calm", "-n 3 --min 3", PROGRAM, ENV)
    assert accuracy(calm.output) > 0.95
    with Job(tmp_path / "run", "-n 3 --min 3", PROGRAM, ENV) as job:
        first = job.wait_for_training(3, step=20)
        kill(first["coordinator_pid"])
        second = job.wait_for_training(3, step=120, after=first["generation"])
        assert len(set(pids(first)) & set(pids(second))) == 2
    job = run_to_end(tmp_path / "run", "-n 3 --min 3", PROGRAM, ENV)
    assert [each["source"] for each in job.events("restore")][1:] == ["peers", "checkpoint"]
    assert last_checkpoint(job.run_dir) == last_checkpoint(calm.run_dir)


def test_the_survivors_of_a_kill_go_on_alone(tmp_path):
    with Job(tmp_path, "-n 3 --no-respawn", PROGRAM, ENV) as job:
        kill(pids(job.wait_for_training(3, step=20))[1])
        assert job.wait() == 0
    assert len(pids(job.events("generation")[-1])) == 2
    assert each_step_once(tmp_path, STEPS)
    assert accuracy(job.output) > 0.95
