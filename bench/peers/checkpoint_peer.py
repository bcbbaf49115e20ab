"""How long PyTorch's `async_save` blocks on 1 GiB: 150 fp32 DTensors over 2 ranks.

Times are seconds on the slowest rank. Methods are interleaved; two warm-up rounds are dropped.
No training runs while a save is in flight, which favours PyTorch.
"""

import json
import shutil
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from peer_common import arguments, run_ranks, slowest

WORLD, TENSORS, ROWS, COLUMNS, WARM_UP = 2, 150, 874, 1024, 2


def cached_stager(shared: bool) -> DefaultStager:
    return DefaultStager(
        StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=shared,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
    )


def measure(folder: Path, rounds: int) -> dict[str, list[float]]:
    mesh = init_device_mesh("cpu", (WORLD,))
    state = {
        f"t{i}": DTensor.from_local(torch.rand(ROWS, COLUMNS), mesh, [Shard(0)])
        for i in range(TENSORS)
    }
    stagers = cached_stager(False), cached_stager(True)
    methods: dict[str, dict[str, Any]] = {
        "default": {},
        "cached_thread": {"async_stager": stagers[0]},
        "cached_process": {
            "async_stager": stagers[1],
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
            "async_checkpointer_type": AsyncCheckpointerType.PROCESS,
        },
    }
    blocked: dict[str, list[float]] = defaultdict(list)
    for _ in range(WARM_UP + rounds):
        for name, options in methods.items():
            if dist.get_rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)
            dist.barrier()
            start = time.perf_counter()
            saving: Any = dcp.async_save(state, checkpoint_id=folder, **options)
            seconds = time.perf_counter() - start
            saving.result()
            blocked[name].append(slowest(seconds))
    for stager in stagers:
        stager.close()
    return {name: values[WARM_UP:] for name, values in blocked.items()}


if __name__ == "__main__":
    scratch, rounds = arguments(__doc__)
    print(json.dumps(run_ranks(scratch, WORLD, measure, scratch / "checkpoint", rounds)))
