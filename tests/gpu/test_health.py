"""The health checks that use a GPU."""

import os
import subprocess

import pytest

from stint_job import BIN, SHARING_A_GPU
from support import BACKEND, TINY_GPT, Job, paced, run_to_end

needs_doubles = pytest.mark.skipif(BACKEND != "doubles", reason="only a double errs on request")


def test_a_sound_gpu_is_admitted_and_agrees_with_its_replicas(tmp_path):
    program = f"{TINY_GPT} --steps 12 --sample 0 --cross-check-every 3"
    job = run_to_end(tmp_path, "-n 3", program, {"STINT_COMPARE_EVERY": 2})
    for each in job.events("admission"):
        assert each["check.gpu_gemm"].startswith(("pass", "warn"))
        assert each["check.gpu_bandwidth"].startswith("pass")
    assert (len(job.events("admission")), len(job.events("generation"))) == (3, 1)
    assert all(each["compute_s"] > 0 for each in job.events("step")[1:])


@needs_doubles
def test_a_gpu_that_multiplies_wrongly_is_refused(tmp_path):
    with Job(tmp_path, "-n 1", paced(5), {"DOUBLES_WRONG_GEMM": 0}) as job:
        assert job.wait() == 2
    assert job.events("admission")[0]["check.gpu_gemm"].startswith("fail")


@needs_doubles
def test_a_cross_check_finds_it_if_it_was_let_in(tmp_path):
    program = f"{TINY_GPT} --steps 12 --sample 0 --cross-check-every 3"
    with Job(tmp_path, "-n 3 --checks none", program, {"DOUBLES_WRONG_GEMM": 1}) as job:
        assert job.wait_for(lambda: job.events("finding"))[0]["check"] == "cross_check"


def test_pairs_on_nccl(tmp_path):
    checks = [
        subprocess.Popen(
            [*SHARING_A_GPU, BIN / f"check_pairs_{BACKEND}", tmp_path],
            env=os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    assert all(" pass: with " in each.communicate(timeout=300)[0] for each in checks)
