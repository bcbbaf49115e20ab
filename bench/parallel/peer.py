"""One PyTorch rank on Gloo, with a workload of suites.py. Rank 0 prints seconds as one JSON line.

The arguments are the file of the store, the rank, the number of ranks, and the workload.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

Workload = dict[str, Any]


def seconds_of(action: Callable[[], object], calls: int) -> list[float]:
    """The slowest rank's time for each call but the first, which warms up."""
    times = torch.zeros(calls + 1, dtype=torch.float64)
    for call in range(calls + 1):
        dist.barrier()
        start = time.perf_counter()
        action()
        times[call] = time.perf_counter() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times[1:].tolist()


class Sleep(torch.autograd.Function):
    """It passes its input and its gradient on, without a copy."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, seconds: float) -> torch.Tensor:
        ctx.seconds = seconds
        time.sleep(seconds)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        time.sleep(2 * ctx.seconds)
        return gradients[0], None, None


class SleepingStage(torch.nn.Module):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.weight = seconds, torch.nn.Parameter(torch.zeros(1))

    def forward(self, x: torch.Tensor) -> Any:
        return Sleep.apply(x, self.weight, self.seconds)


class SleepingLayer(torch.nn.Module):
    """Unlike a stage, it has a gradient, which it clears as stint's does."""

    def __init__(self, seconds: float, elements: int) -> None:
        super().__init__()
        self.seconds, self.weight = seconds, torch.nn.Parameter(torch.zeros(elements))

    def forward(self, x: torch.Tensor) -> Any:
        return Sleep.apply(x, self.weight, self.seconds) + self.weight[0]


def time_fsdp(work: Workload) -> dict[str, list[float]]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def measure(prefetches: bool) -> list[float]:
        layers: list[Any] = [
            fully_shard(SleepingLayer(work["forward_s"], work["elements"]), mesh=mesh)
            for _ in range(work["layers"])
        ]
        model: Any = fully_shard(torch.nn.Sequential(*layers), mesh=mesh)
        if prefetches:  # The CPU has no streams, so only asynchronous calls can overlap.
            model._set_unshard_async_op(True)
            for layer, following in itertools.pairwise(layers):
                layer.set_modules_to_forward_prefetch([following])

        def step() -> None:
            model.zero_grad()
            model(torch.zeros(1, requires_grad=True)).backward()

        return seconds_of(step, work["calls"])

    return {"its defaults": measure(False), "asynchronous prefetch": measure(True)}


def time_pipelines(work: Workload) -> dict[str, list[float]]:
    rank, ranks, count = dist.get_rank(), dist.get_world_size(), work["micro_batches"]
    inputs = [torch.zeros(count, work["elements"])] if rank == 0 else []
    target = torch.zeros(count) if rank == ranks - 1 else None

    def stages(interleave: int) -> list[Any]:
        seconds, total = work["forward_s"] / interleave, ranks * interleave
        return [
            PipelineStage(SleepingStage(seconds), index, total, torch.device("cpu"))
            for index in range(rank, total, ranks)
        ]

    def measure(kind: Any, own: Any) -> list[float]:
        schedule = kind(own, count, loss_fn=lambda output, _: output[0, 0], scale_grads=False)
        step = partial(schedule.step, *inputs, target=target, return_outputs=False)
        return seconds_of(step, work["calls"])

    return {
        "plain": measure(Schedule1F1B, stages(1)[0]),
        "eager": measure(ScheduleInterleaved1F1B, stages(1)),  # It has the longer warm-up.
        "interleaved": measure(ScheduleInterleaved1F1B, stages(2)),
    }


class ExpertLayer:
    """Dispatch, experts that copy their rows and sleep, and combine. No row buffer is allocated."""

    def __init__(self, work: Workload) -> None:
        self.ranks, self.local = dist.get_world_size(), work["local_experts"]
        self.top_k, self.seconds = work["top_k"], work["expert_s"]
        rows, width = work["tokens"] * self.top_k, work["width"]
        torch.manual_seed(dist.get_rank())
        self.choices = torch.randint(self.local * self.ranks, (rows,))
        self.tokens = torch.ones(work["tokens"], width)
        self.packed, self.out = torch.zeros(rows, width), torch.zeros(rows, width)
        self.arrived, self.inputs, self.outputs = torch.zeros(3, 2 * rows, width)

    def counts(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Those that this rank sends and receives, by rank and local expert."""
        sent = torch.bincount(self.choices, minlength=self.ranks * self.local)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        return sent.view(self.ranks, -1), received.view(self.ranks, -1)

    def pack(self, keys: torch.Tensor) -> torch.Tensor:
        order = torch.argsort(keys, stable=True)
        torch.index_select(self.tokens, 0, order // self.top_k, out=self.packed)
        return order

    def expert(self, rows: torch.Tensor, results: torch.Tensor) -> None:
        results.copy_(rows)
        time.sleep(self.seconds)

    def split(self, rows: torch.Tensor, counts: torch.Tensor) -> Any:
        return rows[: int(counts.sum())].split(counts.sum(0).tolist())

    def in_one_call(self) -> None:
        """Each way is one all-to-all, and rows are sorted by expert after it."""
        sent, received = self.counts()
        order, total = self.pack(self.choices), int(received.sum())
        to, back = sent.sum(1).tolist(), received.sum(1).tolist()
        arrived = self.arrived[:total]
        dist.all_to_all_single(arrived, self.packed, back, to)
        experts = torch.arange(self.local).repeat(self.ranks).repeat_interleave(received.flatten())
        by_expert = torch.argsort(experts, stable=True)
        torch.index_select(arrived, 0, by_expert, out=self.inputs[:total])
        inputs, outputs = self.split(self.inputs, received), self.split(self.outputs, received)
        for rows, results in zip(inputs, outputs, strict=True):
            self.expert(rows, results)
        arrived.index_copy_(0, by_expert, self.outputs[:total])
        dist.all_to_all_single(self.packed, arrived, to, back)
        self.out.index_copy_(0, order, self.packed)

    def overlapped(self) -> None:
        """Each local expert has an asynchronous all-to-all each way."""
        sent, received = self.counts()
        order = self.pack(self.choices % self.local * self.ranks + self.choices // self.local)
        packed = self.split(self.packed, sent)
        inputs, outputs = self.split(self.inputs, received), self.split(self.outputs, received)
        to, back = sent.T.tolist(), received.T.tolist()
        start: Any = partial(dist.all_to_all_single, async_op=True)
        calls = [start(inputs[i], packed[i], back[i], to[i]) for i in range(self.local)]
        for i in range(self.local):
            calls[i].wait()
            self.expert(inputs[i], outputs[i])
            calls[i] = start(packed[i], outputs[i], to[i], back[i])
        for call, places, rows in zip(calls, self.split(order, sent), packed, strict=True):
            call.wait()
            self.out.index_copy_(0, places, rows)


def time_experts(work: Workload) -> dict[str, list[float]]:
    layer, seconds = ExpertLayer(work), {}
    for name, method in {"one call": layer.in_one_call, "overlapped": layer.overlapped}.items():
        layer.out.zero_()
        seconds[name] = seconds_of(method, work["calls"])
        if not layer.out.eq(1).all():
            raise RuntimeError("a row did not come back")
    return seconds


if __name__ == "__main__":
    store, own_rank, world, workload = sys.argv[1:]
    # As `chrt -b` does. Gloo is several times slower without it when ranks share cores.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=int(own_rank), world_size=int(world))
    given = json.loads(workload)
    kinds = {"layers": time_fsdp, "micro_batches": time_pipelines, "top_k": time_experts}
    (result,) = (measure(given) for key, measure in kinds.items() if key in given)
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
