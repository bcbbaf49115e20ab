"""Times Gloo's collectives over loopback TCP, as bench/collectives/timing.hpp does the others'."""

import json
import os
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from peer_common import arguments, run_ranks, slowest


def calls_on(count: int) -> dict[str, Callable[[], object]]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    source, target, part = torch.zeros(count), torch.zeros(count), torch.zeros(count // ranks)
    slices = list(target.chunk(ranks)) if rank == 0 else None

    def send_receive() -> None:
        receive = dist.irecv(target, (rank - 1) % ranks)
        for each in (dist.isend(source, (rank + 1) % ranks), receive):
            assert each is not None
            each.wait()

    return {
        "all_reduce": partial(dist.all_reduce, source),
        "reduce_scatter": partial(dist.reduce_scatter_tensor, part, source),
        "all_gather": partial(dist.all_gather_into_tensor, target, part),
        "all_to_all": partial(dist.all_to_all_single, target, source),
        "broadcast": partial(dist.broadcast, source, 0),
        "reduce": partial(dist.reduce, source, 0),
        "gather": partial(dist.gather, part, slices, 0),
        "send_receive": send_receive,
    }


def time_batch(call: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return slowest((time.perf_counter() - start) / calls)


def measure() -> dict[str, dict[int, list[float]]]:
    seconds: dict[str, dict[int, list[float]]] = {}
    for size in (4 << 10, 64 << 10, 1 << 20, 64 << 20):
        calls = min((64 << 20) // size, 100)
        for name, call in calls_on(size // 4).items():
            seconds.setdefault(name, {})[size] = [time_batch(call, calls) for _ in range(6)][1:]
    return seconds


if __name__ == "__main__":
    given = arguments(__doc__, ranks=2)
    # As `chrt -b` does. Gloo is several times slower without it when ranks share cores.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    print(json.dumps(run_ranks(given.scratch, given.ranks, measure)))
