"""One PyTorch model and step, under plain DDP, stint, torchft or NVRx's in-process restart.

A step computes a little and sleeps for the rest of its time, as if it waited for a GPU. Each rank
appends a line to FOLDER/steps for each step that counts.
"""

import argparse
import gc
import json
import os
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS, ROWS, MICRO_BATCHES = 512, 4, 8, 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("system", choices=["plain", "stint", "torchft", "nvrx"])
parser.add_argument("folder", type=Path)
parser.add_argument("--ranks", type=int, required=True)
parser.add_argument("--step", type=float, required=True, help="seconds of sleep")
parser.add_argument("--timeout", type=float, required=True, help="until silence is a fault")
parser.add_argument("--fsdp", action="store_true")
given = parser.parse_args()
TIMEOUT = timedelta(seconds=given.timeout)
log = (given.folder / "steps").open("a", buffering=1)


def build() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def optimizer_for(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def compute(model: nn.Module, ranks: int, between: Callable[[], object]) -> torch.Tensor:
    """The batch is fixed, so fewer ranks take longer."""
    begun = time.monotonic()
    for part in range(1, MICRO_BATCHES + 1):
        end = begun + given.step * given.ranks / ranks * part / MICRO_BATCHES
        time.sleep(max(end - time.monotonic(), 0))
        between()
    model.zero_grad()
    loss: torch.Tensor = (model(torch.randn(ROWS, WIDTH)) - 1).square().mean()
    loss.backward()
    return loss


def note(rank: int, step: int, ranks: int, epoch: int) -> None:
    line = {"time": time.time(), "step": step, "ranks": ranks, "epoch": epoch}
    log.write(json.dumps(line | {"rank": rank, "pid": os.getpid()}) + "\n")


def with_ddp(model: nn.Module, **more: Any) -> DistributedDataParallel:
    return DistributedDataParallel(model, gradient_as_bucket_view=True, **more)


def plain(model: nn.Module, optimizer: torch.optim.AdamW) -> None:
    dist.init_process_group("gloo")
    wrapped = with_ddp(model)
    for step in range(1, 10**9):
        compute(wrapped, given.ranks, lambda: None)
        optimizer.step()
        note(dist.get_rank(), step, given.ranks, 0)


def under_stint(model: nn.Module, optimizer: torch.optim.AdamW) -> None:
    import stint

    def sharded() -> tuple[nn.Module, torch.optim.AdamW]:
        model = build()
        for each in (*model, model):
            fully_shard(each)
        return model, optimizer_for(model)

    def warm_up() -> None:
        model, optimizer = sharded()
        compute(model, given.ranks, lambda: None)
        optimizer.step()

    def train(gen: stint.Generation, model: nn.Module, optimizer: torch.optim.AdamW) -> None:
        if given.fsdp:
            model, optimizer = sharded()
        gen.restore(model=model, optimizer=optimizer)
        wrapped = model if given.fsdp else with_ddp(model, init_sync=False)
        for step in gen.steps(10**9):
            gen.commit(optimizer.step, loss=compute(wrapped, gen.world_size, gen.raise_if_over))
            note(gen.rank, step + 1, gen.world_size, gen.number)

    stint.Job(warm_up=warm_up if given.fsdp else None).run(train, model, optimizer)


def under_torchft(model: nn.Module, optimizer: torch.optim.AdamW) -> None:
    """One rank to a replica. A replica beyond the wanted number is a spare."""
    import torchft

    def load(saved: dict[str, Any]) -> None:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=given.ranks,
        world_size_mode=torchft.manager.WorldSizeMode.FIXED_WITH_SPARES,
        timeout=max(TIMEOUT, timedelta(seconds=2)),
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=os.environ["RANK"],
        hostname="127.0.0.1",
    )

    def reduce(_: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """In place of torchft's own hook, whose assertion fails after a fault."""
        manager.allreduce(bucket.buffer()).wait()
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    # Without the search for unused parameters, DDP would rearrange a survivor's buckets.
    alone = torchft.process_group.ProcessGroupDummy(0, 1)
    wrapped = with_ddp(model, process_group=alone, find_unused_parameters=True)
    wrapped.register_comm_hook(None, reduce)
    while True:
        manager.start_quorum()
        compute(wrapped, given.ranks, lambda: None)
        if manager.should_commit():
            optimizer.step()
            if (rank := manager.participating_rank()) is not None:
                note(rank, manager.current_step(), given.ranks, manager._quorum_id)


def under_nvrx(model: nn.Module, optimizer: torch.optim.AdamW) -> None:
    """It restores nothing itself. The quickest way is a broadcast from the foremost survivor."""
    from nvidia_resiliency_ext import inprocess

    port, is_host = int(os.environ["MASTER_PORT"]) + 1, os.environ["RANK"] == "0"
    store = dist.TCPStore("127.0.0.1", port, is_master=is_host, wait_for_workers=False)
    for each in model.parameters():
        each.grad = torch.zeros_like(each)
    optimizer.step()
    tensors = [each.detach() for each in model.parameters()]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    step = 0
    gc.freeze()  # It collects garbage at each restart.

    def train(call: inprocess.CallWrapper = None) -> None:
        nonlocal step
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        meeting = dist.PrefixStore(str(call.iteration), store)
        dist.init_process_group("gloo", store=meeting, rank=rank, world_size=ranks)
        dist.set_timeout(TIMEOUT / 2)
        newest = torch.tensor(step * ranks + rank)
        dist.all_reduce(newest, dist.ReduceOp.MAX)
        step, source = divmod(int(newest), ranks)
        dist._broadcast_coalesced(
            dist.distributed_c10d._get_default_group(), tensors, 1 << 30, source
        )
        wrapped = with_ddp(model, init_sync=False)
        while True:
            compute(wrapped, ranks, lambda: None)
            with call.atomic():
                optimizer.step()
                step += 1
                note(rank, step, ranks, call.iteration)

    often, assignment = timedelta(milliseconds=20), inprocess.rank_assignment
    inprocess.Wrapper(
        rank_assignment=inprocess.Compose(
            assignment.MaxActiveWorldSize(given.ranks), assignment.FillGaps()
        ),
        monitor_thread_interval=often,
        monitor_process_interval=often,
        progress_watchdog_interval=often,
        heartbeat_interval=TIMEOUT / 5,
        last_call_wait=often,
        termination_grace_time=often,
        soft_timeout=0.9 * TIMEOUT,
        hard_timeout=TIMEOUT,
        heartbeat_timeout=TIMEOUT,
    )(train)()


torch.set_num_threads(1)
if given.system != "stint":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Gloo is at its best with it.
whole = build()
whole(torch.ones(ROWS, WIDTH)).sum().backward()  # So that a spare is warm.
systems = {"plain": plain, "stint": under_stint, "torchft": under_torchft, "nvrx": under_nvrx}
systems[given.system](whole, optimizer_for(whole))
