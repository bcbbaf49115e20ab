"""Jobs of emulated aarch64 processes. tests/aarch64/run builds them and starts this."""

import os
import platform
import subprocess

import pytest

from support import (
    CROSS_BIN,
    TINY_GPT,
    Job,
    each_step_once,
    kill,
    pids,
    run_to_end,
)

PACED = "paced_job --steps 100000000 --step-ms 2 --state-mib 6 --checkpoint-every 20"


def test_the_emulator_has_large_pages_and_an_unsigned_char(tmp_path):
    source = "#include <unistd.h>\nint main() { return getpagesize() != 65536 || char(-1) < 0; }"
    compiler = ["aarch64-linux-gnu-g++", "-xc++", "-", "-o", tmp_path / "probe"]
    subprocess.run(compiler, input=source, text=True, check=True)
    subprocess.run([*os.environ["STINT_TEST_EMULATOR"].split(), tmp_path / "probe"], check=True)


def test_each_rank_is_killed_and_healed(tmp_path):
    with Job(tmp_path, "-n 3", PACED, backend="aarch64") as job:
        generation = job.wait_for_training(3)
        killed = []
        for rank in range(3):
            killed.append(pids(generation)[rank])
            kill(killed[-1])
            generation = job.wait_for_training(3, after=generation["generation"])
    assert [c["pid"] for fault in job.events("fault") for c in fault["culprits"]] == killed
    assert each_step_once(tmp_path, job.events("step")[-1]["step"])


@pytest.mark.skipif(platform.machine() == "aarch64", reason="this machine is one too")
def test_a_native_process_joins_and_is_healed_by_emulated_ones(tmp_path):
    with Job(tmp_path, "-n 3 --no-respawn", PACED, backend="aarch64") as job:
        kill(pids(job.wait_for_training(3))[2])
        shrunk = job.wait_for_training(2)
        # It is another host: two page sizes never meet under one kernel.
        with Job(tmp_path, "-n 1", PACED, {"STINT_HOST": "native"}, backend="host"):
            grown = job.wait_for_training(3, after=shrunk["generation"])
            job.wait_for_training(3, job.events("restore")[-1]["step"] + 30)
    assert job.events("generation")[-1] == grown


def test_training_moves_between_architectures_with_the_same_losses(tmp_path):
    program = f"{TINY_GPT} --sample 5 --steps"
    native = run_to_end(tmp_path / "native", "-n 2", f"{program} 12", backend="host")
    for steps, backend in [(4, "host"), (8, "aarch64"), (12, "host")]:
        mixed = run_to_end(tmp_path / "mixed", "-n 2", f"{program} {steps}", backend=backend)
    expected = [step["loss"] for step in native.events("step")]
    assert [step["loss"] for step in mixed.events("step")] == pytest.approx(expected, rel=1e-4)


def test_a_build_without_cuda_says_so(tmp_path):
    with Job(tmp_path, "-n 1", f"{TINY_GPT} --steps 1 --device cuda", backend="aarch64") as job:
        assert job.wait() == 2
    assert f"{CROSS_BIN}/train_gpt_cuda: it is missing; only a build with CUDA" in job.output
