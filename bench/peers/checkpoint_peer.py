"""How long PyTorch's `async_save` blocks, on 150 fp32 tensors that are sharded over the ranks.

A sample is the seconds that the slowest rank spends in the call and, `--step` seconds later, in
waiting until the state may change again. No training runs meanwhile, which favours PyTorch. The
methods are interleaved. With `--writer discarding` no tensor reaches the disk.
"""

import json
import shutil
import time
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.futures import Future

from peer_common import arguments, run_ranks, slowest

TENSORS, COLUMNS = 150, 1024
HOPELESS = 5  # A method that blocks so many times as long as the best gets no further round.


class DiscardingWriter(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        nothing: Future[list[WriteResult]] = Future()
        nothing.set_result([])
        return nothing


def options_for(method: str, on_gpu: bool) -> dict[str, Any]:
    """The arguments of `async_save`. Memory is pinned only for a GPU."""

    def stager(shared: bool = False, in_background: bool = False) -> DefaultStager:
        made = DefaultStager(
            StagingOptions(
                use_pinned_memory=on_gpu,
                use_shared_memory=shared,
                use_async_staging=in_background,
                use_non_blocking_copy=on_gpu,
            )
        )
        # PyTorch 2.11 closes this after each save, which drops its memory and breaks the next save.
        made._state_dict_stager.close = lambda: None  # type: ignore[method-assign]
        return made

    match method:
        case "default":
            return {}
        case "cached_thread":
            return {"async_stager": stager()}
        case "cached_process":
            return {
                "async_stager": stager(shared=True),
                "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
                "async_checkpointer_type": AsyncCheckpointerType.PROCESS,
            }
        case "background_staging":
            return {"async_stager": stager(in_background=True)}
        case "blocking_staging":
            return {"async_stager": BlockingAsyncStager(cache_staged_state_dict=on_gpu)}
    raise ValueError(f"there is no method {method}")


def make_state(given: Namespace) -> dict[str, torch.Tensor]:
    rows = round(given.mib * 2**20 / (4 * given.ranks * TENSORS * COLUMNS))
    shards = {f"t{i}": torch.rand(rows, COLUMNS, device=given.device) for i in range(TENSORS)}
    if given.ranks == 1:
        return shards
    mesh = init_device_mesh(given.device, (given.ranks,))
    return {name: DTensor.from_local(each, mesh, [Shard(0)]) for name, each in shards.items()}


def stall(state: dict[str, torch.Tensor], given: Namespace, options: dict[str, Any]) -> float:
    folder = given.scratch / "checkpoint"
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    writer = (DiscardingWriter if given.writer == "discarding" else dcp.FileSystemWriter)(folder)
    dist.barrier()
    start = time.perf_counter()
    saving = dcp.async_save(state, storage_writer=writer, **options)
    seconds = time.perf_counter() - start
    if isinstance(saving, AsyncSaveResponse):
        time.sleep(given.step)
        start = time.perf_counter()
        saving.staging_completion.result()
        seconds += time.perf_counter() - start
        saving = saving.upload_completion
    saving.result()
    return slowest(seconds)


def measure(given: Namespace) -> dict[str, list[float]]:
    state = make_state(given)
    methods = {name: options_for(name, given.device == "cuda") for name in given.methods.split(",")}
    for _ in range(given.warm):
        for options in methods.values():
            stall(state, given, options)
    blocked = {name: [stall(state, given, options)] for name, options in methods.items()}
    best = min(first for (first,) in blocked.values())
    for _ in range(given.rounds - 1):
        for name, options in methods.items():
            if blocked[name][0] <= HOPELESS * best:
                blocked[name].append(stall(state, given, options))
    for options in methods.values():
        if "async_stager" in options:
            options["async_stager"].close()
    return blocked


if __name__ == "__main__":
    given = arguments(
        __doc__,
        device="cpu",
        ranks=2,
        mib=1024,
        step=0.0,
        warm=2,  # Rounds that are dropped.
        writer="files",
        methods="default,cached_thread,cached_process",
    )
    print(json.dumps(run_ranks(given.scratch, given.ranks, measure, given)))
