"""Median seconds of Gloo's fp32 all-reduce over loopback TCP, by ranks and bytes."""

import json
import os
from functools import partial

import torch
import torch.distributed as dist

from peer_common import arguments, median_seconds, run_ranks


def measure() -> dict[int, float]:
    return {
        size: median_seconds(partial(dist.all_reduce, torch.zeros(size // 4)), calls)
        for size, calls in [(4 << 10, 300), (1 << 20, 300), (64 << 20, 15)]
    }


if __name__ == "__main__":
    scratch = arguments(__doc__).scratch
    # As `chrt -b` does. Gloo is several times slower without it when ranks share cores.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    print(json.dumps({world: run_ranks(scratch, world, measure) for world in (2, 4)}))
