"""`examples/run`, shortened."""

import os
import subprocess

from stint_job import ROOT


def demonstrate(*arguments):
    command = [ROOT / "examples/run", *arguments]
    variables = os.environ | {"STINT_SKIP_BUILD": "1"}
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


def test_it_kills_a_rank_takes_another_in_and_sums_up():
    done = demonstrate("--steps", "120")
    assert done.returncode == 0, done.stderr
    position = 0
    for words in [
        "tokens/s",
        "killing rank",
        "process died",
        "state from peers",
        "generated text",
        "goodput",
    ]:
        position = done.stdout.index(words, position)


def test_it_stops_at_bad_input(tmp_path):
    done = demonstrate("--data", tmp_path / "absent")
    assert done.returncode == 2
    assert (done.stdout + done.stderr).count("does not exist") == 1
