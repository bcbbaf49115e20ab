"""The GPU benchmarks run to their end over the doubles, and so do their peers on the CPU."""

import json
import os
import subprocess
import sys

import pytest

from stint_job import BIN, ISOLATED, ROOT, count_gpus
from test_pytorch import PYTHON

WITH_PEERS = ["save_stall", "recovery", "train_gpt"]

pytestmark = pytest.mark.skipif(
    not (BIN / "gpu_bench_doubles").exists(), reason="CUDA is not installed"
)


def bench(*arguments, status=0, wrapper=(), **variables):
    command = [*wrapper, sys.executable, ROOT / "bench/gpu.py", "--json", "--rounds=2", *arguments]
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=False)
    assert done.returncode == status
    return {row.pop("measure"): row for row in json.loads(done.stdout or "[]")}


def test_a_rehearsal_gives_no_figure_and_skips_only_the_rows_whose_peer_is_missing(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    rows = bench("--rehearse", STINT_PEER_PYTHON=tmp_path / "bin/python")
    assert len(rows) == 7
    for name, row in rows.items():
        assert set(row) == {"status", "detail"}
        assert row["status"] == ("skipped" if name in WITH_PEERS else "rehearsed")
        assert ("has no PyTorch" in row["detail"]) == (name in WITH_PEERS)
    assert "shared memory of the launcher" in rows["snapshot"]["detail"]


@pytest.mark.skipif(not PYTHON.exists(), reason="PyTorch is not installed")
def test_the_peers_run():
    rows = bench("--rehearse", "--only", *WITH_PEERS, wrapper=ISOLATED, STINT_PEER_PYTHON=PYTHON)
    assert [row["status"] for row in rows.values()] == ["rehearsed"] * 3


def test_a_row_that_fails_is_missed_and_the_next_still_runs():
    rows = bench("--rehearse", "--only", "job_step", "snapshot", status=1, DOUBLES_FAULT="sticky@1")
    assert [row["status"] for row in rows.values()] == ["missed", "rehearsed"]
    assert "it failed" in rows["job_step"]["detail"]


def test_a_peer_that_fails_is_named(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('this PyTorch is broken')")
    variables = {"STINT_PEER_PYTHON": sys.executable, "PYTHONPATH": tmp_path}
    row = bench("--rehearse", "--only", "train_gpt", status=1, **variables)["train_gpt"]
    assert row["status"] == "missed"
    assert "the peer failed" in row["detail"]
    assert "this PyTorch is broken" in row["detail"]


def test_a_simulated_recovery_is_labelled_and_its_parts_show_the_costs():
    costs = {f"DOUBLES_{name}_MS": 10 for name in ("KERNELS", "CONNECT", "ABORT", "CONTEXT")}
    costs["DOUBLES_CREATE_MS"] = 100
    rows = bench("--simulate", "--only", "spare", "replacement", "shrink_3d", **costs)
    for row in rows.values():
        assert row["status"] == "simulated"
        assert "DOUBLES_CREATE_MS=100" in row["detail"]
        assert row["parts_s"]["detection"] > 0
        assert row["parts_s"]["communicator"] >= 0.1
        assert sum(row["parts_s"].values()) == pytest.approx(row["stint_s"], abs=1e-3)
    assert rows["spare"]["all_ranks_s"] == rows["spare"]["stint_s"]
    assert rows["replacement"]["all_ranks_s"] >= rows["replacement"]["stint_s"]
    assert rows["shrink_3d"]["all_ranks_s"] is None


@pytest.mark.skipif(count_gpus() > 0, reason="not here: it needs a host without a GPU")
def test_without_a_gpu_nothing_is_measured():
    assert bench(status=77) == {}


def test_an_unknown_name_is_refused(capfd):
    bench("--only", "spare", status=2)
    assert "--only takes snapshot, " in capfd.readouterr().err
