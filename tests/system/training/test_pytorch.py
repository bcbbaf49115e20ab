"""PyTorch reads what stint writes, and the reverse. `bench/run` and `.ci/run` install it."""

import os
import struct
import subprocess
from pathlib import Path

import pytest

from support import checkpoints, run_to_end, stint
from test_checkpoint_only import newest_tensors, train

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

TWO_RANKS = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

shards, meeting = sys.argv[1:]
child = os.fork()
rank = int(child == 0)
dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
mine = (torch.arange(30).view(5, 6) * 1000 + 3)[:, 3 * rank : 3 * rank + 3]
local = {name: torch.zeros(5, 3, dtype=torch.int64) for name in ("columns", "flat")}
state = {name: DTensor.from_local(part, mesh, [Shard(1)]) for name, part in local.items()}
dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(shards))
right = all(torch.equal(tensor.to_local(), mine) for tensor in state.values())
dist.barrier()
os._exit(int(not right or (child != 0 and os.waitpid(child, 0)[1] != 0)))
"""

WRITER = """
import json, pathlib, sys, torch
from safetensors.torch import save_file

single, indexed = map(pathlib.Path, sys.argv[1:])
single.mkdir(), indexed.mkdir()
weights = torch.arange(70.0).view(10, 7) * 2
others = {"rate": torch.tensor(0.0), "none": torch.zeros(0, 3), "z": torch.zeros(2).cfloat()}
save_file(others | {"weights": weights}, single / "model.safetensors")
save_file(others, indexed / "a.safetensors", {"format": "pt"})
save_file({"weights": weights.bfloat16()}, indexed / "b.safetensors")
index = {"weight_map": dict.fromkeys(others, "a.safetensors") | {"weights": "b.safetensors"}}
(indexed / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
"""

pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="PyTorch is not installed")


def test_pytorch_loads_the_shards_and_the_export(tmp_path):
    run_to_end(tmp_path / "run", "-n 8", "scripted_job", {"STEPS": 3, "TENSOR": 2, "FLAT": 1})
    ((_, shards),) = checkpoints(tmp_path / "run")
    assert stint("checkpoint", "export", shards, tmp_path / "out").returncode == 0
    exported = tmp_path / "out/model-00001-of-00001.safetensors"
    subprocess.run([PYTHON, "-c", READER, shards, exported], check=True)
    subprocess.run(
        [PYTHON, "-c", TWO_RANKS, shards, tmp_path / "meeting"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
    )


def test_three_ranks_load_what_python_wrote(tmp_path):
    models = [tmp_path / "single", tmp_path / "indexed"]
    subprocess.run([PYTHON, "-c", WRITER, *models], check=True)
    for model in models:
        train(model / "run", 3, 10, {"PRETRAINED": model})  # At the rate of 0 that it loads.
        expected = ("F32", [10, 7], struct.pack("<70f", *range(0, 140, 2)))
        assert newest_tensors(model / "run")["weights"] == expected
