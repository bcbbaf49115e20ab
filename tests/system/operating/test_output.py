"""A job outlives its own output."""

import contextlib
import os
import pty
import subprocess
import time

import pytest

from stint_job import BIN
from support import each_step_once, steps

STEPS = 100


@contextlib.contextmanager
def printing_job(run_dir, output, wrapper=()):
    """Each step prints more than a pipe holds."""
    command = [*wrapper, BIN / "stint", "run", "-n", "2", "--run-dir", run_dir, "--"]
    variables = os.environ | {"STEPS": str(STEPS), "PRINT_BYTES": "100000"}
    with subprocess.Popen(
        [*command, BIN / "plain_job"], env=variables, stdout=output, stderr=output
    ) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


def await_step(run_dir, launcher, step):
    deadline = time.monotonic() + 120
    while step not in steps(run_dir):
        assert launcher.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("make_ends", [os.pipe, pty.openpty])
def test_its_reader_may_stand_still_and_then_go_away(tmp_path, make_ends):
    reader, writer = make_ends()
    with printing_job(tmp_path, writer) as launcher:
        os.close(writer)
        await_step(tmp_path, launcher, STEPS // 2)
        os.close(reader)
        assert launcher.wait(120) == 0
    assert each_step_once(tmp_path, STEPS)


def test_a_reader_that_keeps_up_gets_all_of_it(tmp_path):
    with printing_job(tmp_path, subprocess.PIPE) as launcher:
        printed, _ = launcher.communicate(timeout=120)
    assert len(printed) == 2 * STEPS * 100_001 + len(f"{STEPS} updates\n")


def test_a_complete_job_waits_for_a_slow_reader(tmp_path):
    with printing_job(tmp_path, subprocess.PIPE) as launcher:
        await_step(tmp_path, launcher, STEPS)
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(12)
        printed, _ = launcher.communicate(timeout=120)
    assert len(printed) == 2 * STEPS * 100_001 + len(f"{STEPS} updates\n")


def test_its_descriptors_may_be_closed(tmp_path):
    with printing_job(tmp_path, None, ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "-"]) as launcher:
        assert launcher.wait(120) == 0
    assert each_step_once(tmp_path, STEPS)
