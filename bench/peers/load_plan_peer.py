"""How long PyTorch's DCP takes to plan one rank's load, and how much memory that adds.

`--action write` stores the `.metadata` that `--writers` ranks would, each with one row of every
tensor. `--action plan`, in a fresh process, reads it and makes the local plan of one rank in a fake
process group. It reads no tensor, which favours PyTorch.
"""

import json
import re
import time
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from peer_common import arguments

COLUMNS = 16
STORED_BYTES = 1577  # Of one such row, as `torch.save` writes it.


def names(given: Namespace) -> list[str]:
    return [f"model.layers.{i}.weight" for i in range(given.tensors)]


def memory_mib(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def write(given: Namespace, folder: Path) -> dict[str, float]:
    files = [f"__{rank}_0.distcp" for rank in range(given.writers)]
    metadata = Metadata({})
    results = []
    for place, name in enumerate(names(given)):
        chunks = [
            ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([1, COLUMNS]))
            for rank in range(given.writers)
        ]
        metadata.state_dict_metadata[name] = TensorStorageMetadata(
            TensorProperties(torch.uint8), torch.Size([given.writers, COLUMNS]), chunks
        )
        for rank, chunk in enumerate(chunks):
            stored = _StorageInfo(files[rank], place * STORED_BYTES, STORED_BYTES)
            index = MetadataIndex(name, chunk.offsets, rank)
            results.append(WriteResult(index, STORED_BYTES, stored))
    folder.mkdir(exist_ok=True)
    writer = dcp.FileSystemWriter(folder)
    writer.set_up_storage_writer(True, rank=0)
    writer.finish(metadata, [results])
    return {"mib": (folder / ".metadata").stat().st_size / 2**20}


def plan(given: Namespace, folder: Path) -> dict[str, float]:
    rank = given.writers // 2
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=given.writers)
    mesh = init_device_mesh("cpu", (given.writers,))
    state = {
        name: DTensor.from_local(torch.zeros(1, COLUMNS, dtype=torch.uint8), mesh, [Shard(0)])
        for name in names(given)
    }
    before = memory_mib("VmRSS")
    start = time.perf_counter()
    planner = dcp.DefaultLoadPlanner()
    planner.set_up_planner(state, dcp.FileSystemReader(folder).read_metadata())
    items = planner.create_local_plan().items
    seconds = time.perf_counter() - start
    if [each.storage_index.index for each in items] != [rank] * given.tensors:
        raise SystemExit("the plan does not read this rank's row of each tensor")
    return {"seconds": seconds, "extra_mib": memory_mib("VmHWM") - before}


if __name__ == "__main__":
    given = arguments(__doc__, action="plan", writers=512, tensors=1000)
    action = {"write": write, "plan": plan}[given.action]
    print(json.dumps(action(given, given.scratch / "dcp")))
