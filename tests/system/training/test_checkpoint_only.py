"""The checkpointer in a loop that has no job, and saves that are cut off in real processes."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import tempfile

import pytest

from stint_job import BIN
from support import checkpoints, contents, read_safetensors, stint


def run_ranks(run_dir, size, steps, env=None, env_by_rank=None):
    """Each rank's exit status and output. A rank's input ends once those before it have exited."""
    common = os.environ | {"RUN_DIR": run_dir, "WORLD_SIZE": size, "STEPS": steps} | (env or {})
    with tempfile.TemporaryDirectory() as meeting:
        ranks = []
        for rank in range(size):
            own = common | {"RANK": rank, "MEETING_DIR": meeting}
            own |= (env_by_rank or {}).get(rank, {})
            ranks.append(
                subprocess.Popen(
                    [BIN / "checkpoint_only"],
                    env={name: str(value) for name, value in own.items()},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            )
        try:
            outputs = [each.communicate(timeout=120)[0] for each in ranks]
        finally:
            for each in ranks:
                each.kill()
    return [(each.returncode, output) for each, output in zip(ranks, outputs, strict=True)]


def train(run_dir, size, steps, env=None):
    """The step that it started after."""
    results = run_ranks(run_dir, size, steps, env)
    assert [status for status, _ in results] == [0] * size, results
    return int(results[0][1].split()[-1])


def newest_tensors(run_dir):
    with tempfile.TemporaryDirectory(dir=run_dir) as out:
        assert stint("checkpoint", "export", checkpoints(run_dir)[-1][1], out).returncode == 0
        return read_safetensors(run_dir / out / "model-00001-of-00001.safetensors")


def test_it_resumes_at_other_world_sizes_bit_for_bit(tmp_path):
    train(tmp_path / "straight", 1, 40)
    assert train(tmp_path / "run", 4, 15) == 0
    assert train(tmp_path / "run", 2, 20) == 10
    assert train(tmp_path / "run", 3, 40) == 20
    assert newest_tensors(tmp_path / "run") == newest_tensors(tmp_path / "straight")
    train(tmp_path / "run", 1, 130)
    assert [step for step, _ in checkpoints(tmp_path / "run")] == [50, 100, 120, 130]


@pytest.mark.parametrize(
    ("size", "victim", "fault", "lasts"),
    [(1, 0, 0, 0), (1, 0, errno.ENOSPC, 1), (1, 0, errno.EIO, 0), (2, 0, 0, 0), (2, 1, 0, 0)],
    ids=["SIGKILL", "ENOSPC from then on", "EIO once", "the first of two", "the last of two"],
)
def test_a_save_struck_at_any_file_operation_leaves_a_whole_checkpoint(
    tmp_path, size, victim, fault, lasts
):
    """The ranks save in turn. In a race, a number would mean another operation in each run."""
    before, run = tmp_path / "before", tmp_path / "run"
    train(before, size, 20)
    previous = contents(checkpoints(before)[-1][1])
    struck, resumed_at = [], set()
    for number in itertools.count(1):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(before, run)
        plan = {"FAULT": fault, "FAULT_AT": number, "FAULT_LASTS": lasts}
        preload = {"LD_PRELOAD": BIN / "storage_faults.so"}
        status, output = run_ranks(run, size, 30, preload, {victim: plan})[victim]
        if "struck" not in output:
            break
        struck.append(output.split("struck ")[1].split()[0])
        assert status in ((0, 1) if fault else (-signal.SIGKILL,)), output
        assert status != 1 or os.strerror(fault) in output

        listed = dict(checkpoints(run))
        assert contents(listed[20]) == previous
        assert status != 0 or 30 in listed
        for folder in listed.values():
            assert stint("checkpoint", "verify", folder).returncode == 0
        assert train(run, 1, 40) == max(listed)
        resumed_at.add(max(listed))
        assert len(os.listdir(run / "checkpoints")) == 2
    assert {"openat", "write", "fdatasync", "linkat", "fsync"} <= set(struck)
    if victim == 0:  # The first makes the folder.
        assert "mkdir" in struck
    if victim == size - 1:  # The last publishes.
        assert {"pread", "remove", "unlinkat"} <= set(struck)
        assert resumed_at == {20, 30}
