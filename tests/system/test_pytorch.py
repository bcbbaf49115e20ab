"""PyTorch reads what stint writes. `bench/run` and `.ci/run` install it."""

import os
import subprocess
from pathlib import Path

import pytest

from support import checkpoints, run_to_end, stint

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PYTHON = CACHE / "stint/peers/bin/python"

READER = """
import sys, torch, torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

shards, exported = sys.argv[1:]
matrix = torch.arange(30).view(5, 6) * 1000 + 3
expected = {"columns": matrix, "flat": matrix, "updates": torch.tensor(3)}
resharded = {name: torch.zeros_like(value) for name, value in expected.items()}
dcp.load(resharded, storage_reader=dcp.HuggingFaceStorageReader(shards))
torch.testing.assert_close(resharded, expected)
torch.testing.assert_close(load_file(exported), expected)
"""


@pytest.mark.skipif(not PYTHON.exists(), reason="PyTorch is not installed")
def test_pytorch_loads_the_shards_and_the_export(tmp_path):
    run_to_end(tmp_path / "run", "-n 8", "scripted_job", {"STEPS": 3, "TENSOR": 2, "FLAT": 1})
    ((_, shards),) = checkpoints(tmp_path / "run")
    assert stint("checkpoint", "export", shards, tmp_path / "out").returncode == 0
    exported = tmp_path / "out/model-00001-of-00001.safetensors"
    subprocess.run([PYTHON, "-c", READER, shards, exported], check=True)
